"""Streams. Queued work runs only when the host waits for it, or for work that is ordered after it.

That is the latest that CUDA allows, so code that forgets a wait sees what was there before.
"""

import collections
import itertools
import threading

LEGACY_HANDLES = (0, 1)  # CUDA has two names for the default stream.


class Stream:
    def __init__(self, device, blocking):
        self.device = device
        self.blocking = blocking  # A blocking stream takes turns with its device's default stream.
        self.is_destroyed = False  # Its handle is then void, but its work still runs.
        self.pending = collections.deque()
        self.queued = 0  # This counts all the work that was ever queued, so it also marks a point in the stream.

    def append(self, work):
        """Queues a function, ordered only within this stream."""
        self.queued += 1
        self.pending.append(work)

    def has_reached(self, point):
        return self.queued - len(self.pending) >= point

    def run_until(self, point):
        while not self.has_reached(point):
            self.pending.popleft()()

    def wait_for(self, other, point):
        """What is queued from now on runs after `other` has reached that point."""
        if not other.has_reached(point):
            self.append(lambda: other.run_until(point))


class Streams:
    def __init__(self, devices):
        self.default = [Stream(device, blocking=False) for device in range(devices)]
        self.running = False
        self._created = {}
        self._handles = itertools.count(100)
        self._lock = threading.RLock()

    def create(self, device, blocking):
        handle = next(self._handles)
        self._created[handle] = Stream(device, blocking)
        return handle

    def find(self, handle, device):
        """None if the handle names no stream."""
        stream = self.default[device] if handle in LEGACY_HANDLES else self._created.get(handle)
        return stream if stream and not stream.is_destroyed else None

    def queue(self, stream, work):
        """Queues a function, after whatever the rule of the default stream puts before it."""
        default = self.default[stream.device]
        if stream is default:
            earlier = [other for other in self._created.values() if other.blocking and other.device == stream.device]
        else:
            earlier = [default] if stream.blocking else []
        for other in earlier:
            stream.wait_for(other, other.queued)
        stream.append(work)

    def mark(self, stream):
        """The point that follows all the work which the stream would wait for now."""
        self.queue(stream, lambda: None)
        return stream, stream.queued

    def wait(self, stream, point):
        """The host waits. A fault in the work is raised here, as a card would report it."""
        with self._lock:
            if self.running:  # The garbage collector has freed something in the middle of a piece of work.
                return
            self.running = True
            try:
                stream.run_until(point)
            finally:
                self.running = False

    def drain(self, device=None):
        """Waits for every stream of one device, or of all."""
        for stream in [*self.default, *self._created.values()]:
            if device in (None, stream.device):
                self.wait(stream, stream.queued)
