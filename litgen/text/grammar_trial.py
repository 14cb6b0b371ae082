"""A program that compiles the grammar on its input, under limits on time, memory and stack.

llguidance is native code: a stack overflow or a failed allocation in it ends the process, and nothing can interrupt it.
So a grammar is tried here before the real process compiles it. This file is run by its path, and imports no litgen.
"""

import resource
import signal
import sys
import threading
from contextlib import suppress

_MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20  # less than the real process's threads have, so that what passes here is safe there


def main(cpu_seconds: float) -> None:
    import llguidance

    grammar = sys.stdin.buffer.read().decode()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # there is a lower limit already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # CPU time, so that a busy machine refuses nothing more
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(grammar,))
    thread.start()
    thread.join()
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(float(sys.argv[1]))
