// The thread pool on which the CPU runs kernels and sorts.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

const i64 MOST_THREADS = 64;

// Each process makes one pool, and never destroys it, since its threads may outlive static destructors.
class ThreadPool {
 public:
  // Runs `work` on this thread, as number 0, and on up to `helpers` others.
  // Any one call of it must be able to finish the job.
  void share(int helpers, const std::function<void(int)>& work) {
    const std::unique_lock<std::mutex> turn(in_use, std::try_to_lock);
    if (!turn) return work(0);  // another evaluator has the pool
    std::unique_lock<std::mutex> lock(state);
    try {
      for (; started < helpers; ++started) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // at the process's thread limit, those that exist will do
    }
    job = &work;
    vacancies = helpers;
    lock.unlock();
    posted.notify_all();
    work(0);
    lock.lock();
    vacancies = 0;
    wait(finished, lock, [this] { return working == 0; });
  }

 private:
  // Launches come in quick succession, and waking from sleep takes as long as a small one. So it looks on a while
  // first.
  template <typename Ready>
  static void wait(std::condition_variable& signal, std::unique_lock<std::mutex>& lock, Ready ready) {
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!ready() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    signal.wait(lock, ready);
  }

  void serve() {
    std::unique_lock<std::mutex> lock(state);
    for (;;) {
      wait(posted, lock, [this] { return vacancies > 0; });
      const int thread = vacancies--;
      ++working;
      lock.unlock();
      (*job)(thread);
      lock.lock();
      if (--working == 0) finished.notify_one();
    }
  }

  std::mutex in_use, state;
  std::condition_variable posted, finished;
  const std::function<void(int)>* job = nullptr;
  int started = 0;
  std::atomic<int> vacancies{0}, working{0};  // changed only under `state`
};

struct Threads {
  ThreadPool* pool;  // It may be null if the count is 1.
  i64 count;
};

// Calls `run(task)` for every task in [0, tasks) on up to so many threads. It must not throw.
//
// Each thread works through a stretch of its own before it helps with the others'. So neighbouring tasks seldom share a
// cache line between cores, and a core tends to meet the same rows in one kernel after another.
template <typename Run>
void run_tasks(i64 tasks, Threads threads, Run run) {
  if (std::min(tasks, threads.count) <= 1) {
    for (i64 task = 0; task < tasks; ++task) run(task);
    return;
  }
  struct alignas(128) Progress {
    std::atomic<i64> done{0};
  } progress[MOST_THREADS];
  const i64 stretches = std::min({tasks, threads.count, MOST_THREADS});
  const auto work = [&](int thread) {
    for (i64 turn = 0; turn < stretches; ++turn) {
      const i64 stretch = (thread + turn) % stretches, end = tasks * (stretch + 1) / stretches;
      for (i64 task; (task = tasks * stretch / stretches + progress[stretch].done++) < end;) run(task);
    }
  };
  threads.pool->share(stretches - 1, work);
}
