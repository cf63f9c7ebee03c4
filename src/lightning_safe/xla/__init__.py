"""torch-xla: facts about its runtime, the device loader, and its workers. torch-xla is imported only when needed."""
