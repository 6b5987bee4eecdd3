// The thread pool on which the CPU runs kernels and sorts.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

class ThreadPool {
 public:
  // A forked child has none of its parent's threads, so it starts a pool of its own. Pools are never destroyed: their
  // threads may outlive static destructors.
  static ThreadPool& instance() {
    static std::atomic<ThreadPool*> current;
    ThreadPool* pool = current;
    if (!pool || pool->process != getpid()) current = pool = new ThreadPool;
    return *pool;
  }

  // Runs `work` on this thread and on up to `helpers` others. Any one call of it must be able to finish the job.
  void share(int helpers, const std::function<void()>& work) {
    const std::unique_lock<std::mutex> turn(in_use, std::try_to_lock);
    if (!turn) return work();  // another evaluator has the pool
    std::unique_lock<std::mutex> lock(state);
    try {
      for (; started < helpers; ++started) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // at the process's thread limit, those that exist will do
    }
    job = &work;
    vacancies = helpers;
    lock.unlock();
    posted.notify_all();
    work();
    lock.lock();
    vacancies = 0;
    finished.wait(lock, [this] { return working == 0; });
  }

 private:
  void serve() {
    std::unique_lock<std::mutex> lock(state);
    for (;;) {
      posted.wait(lock, [this] { return vacancies > 0; });
      --vacancies, ++working;
      lock.unlock();
      (*job)();
      lock.lock();
      if (--working == 0) finished.notify_one();
    }
  }

  const pid_t process = getpid();
  std::mutex in_use, state;
  std::condition_variable posted, finished;
  const std::function<void()>* job = nullptr;
  int started = 0, vacancies = 0, working = 0;
};

// Calls `run(task)` for every task in [0, tasks), lowest first, on up to `threads` threads. It must not throw.
template <typename Run> void run_tasks(i64 tasks, i64 threads, Run run) {
  std::atomic<i64> next(0);
  const auto work = [&] {
    for (i64 task; (task = next++) < tasks;) run(task);
  };
  const int helpers = std::min(tasks, threads) - 1;
  helpers > 0 ? ThreadPool::instance().share(helpers, work) : work();
}
