"""How long ranks wait, in seconds. Read a value where it is used, as ``timeouts.IDLE``, so that a test can set it."""

# Pauses. They always run out and nothing has to happen during them, so a test may shorten them on any machine.

# Between two looks of a thread that watches a rank.
TICK = 0.25
# A rank that has made no progress for this long starts to ask the store for news.
IDLE = 3.0
# Between two looks for a signal that has reached another rank.
SIGNAL_POLL = 0.5

# Head starts. They run out too, but another rank has to get something done during them.

# A launcher stops every rank when one exits, so the others hold back for the one that reports.
HOLD_BACK = 2.0
# For other ranks to fail too, before the first one reports.
FAIL_TOO = 0.5
# For the other ranks to stop using the store. It is longer than the time between two requests of any polling thread.
STORE_CLOSING = 1.25
# For a child that is in a collective to raise, after its parent has died.
ORPHAN_GRACE = 4.0
# For our watchdog to name a rank that has died, and for torch to dump its flight recorder.
NCCL_GRACE = 8.0

# Limits. The wait ends as soon as its event happens, so a shorter limit saves no time and fails on a slow machine.

# For a few requests to a store that may be frozen, or a write to a pipe that may be full.
POST = 3.0
# For a connection to the store, and for each of its requests.
CONNECTION = 10.0
# For one of our threads to end.
JOIN = 2.0
# For the idle ranks to say where they are.
QUERY = 2.0
# For a loader's worker to say where it is.
WORKER = 1.0
# For some rank to say why another has gone.
NEWS = 2.0
# Rank 0 keeps the store open until all ranks know why the job ends. One that is in its own code asks after IDLE.
LINGER = 5.0
# Rank 0 waits for ranks that end a run with it, in case the script destroys the process group straight afterwards.
FINISH_TOGETHER = 0.02
# For the children to print their own errors before their parent prints the cause.
CHILDREN_PRINT = 3.0
# For the children to exit, or for the parent to notice that one has failed.
CHILDREN_GRACE = 5.0
# The same, while the parent is looking for the cause of an error.
CHILDREN_GRACE_WHILE_HANDLING = 25.0
# For the other ranks to notice a failure, and to post their part of its checkpoint.
GATHER = 10.0
# For each stage of that save, beside the time that its size needs.
SAVE = 30.0
# For SLURM's other tasks to show up. srun starts them together, and they all have the same imports ahead.
SRUN = 45.0
