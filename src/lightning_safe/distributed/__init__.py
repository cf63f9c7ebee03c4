"""Several ranks: the store, the watchdog, the rendezvous, and how a failed job ends."""
