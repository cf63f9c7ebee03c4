"""Several ranks: the watchdog, agreement between ranks, and checks of the cluster."""
