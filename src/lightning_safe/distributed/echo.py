"""Tells an error that only says "another rank has gone" from a rank's own, and finds out what it is the echo of."""

import dis

from lightning_safe.core import signatures
from lightning_safe.distributed import hang_findings, timeouts
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.store import Ending, Peers
from lightning_safe.findings import summarise


def is_from_torch(error: BaseException) -> bool:
    """Returns whether torch's compiled code raised the error, other than in a call on a store of the user's own."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is None or not isinstance(error, RuntimeError):
        return False
    if str(traceback.tb_frame.f_globals.get("__name__")).startswith("torch.distributed."):
        return True
    is_statement = traceback.tb_frame.f_code.co_code[traceback.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not is_statement and type(error).__name__ in ("RuntimeError", "DistBackendError")


def is_echo(error: BaseException) -> bool:
    """Returns whether the error only says that another rank has gone."""
    roles = {signature.role for signature in signatures.recognise(signatures.text_of(error))}
    return is_from_torch(error) and roles == {signatures.Role.ECHO} and "rank-failed" in signatures.suspects(error)


def why_a_peer_is_gone(peers: Peers, error: BaseException) -> Ending | None:
    """Finds out why another rank has gone.

    If nobody gives a reason, the ranks that are left work out who is missing. If none is, the error stands.
    """
    try:
        if ending := peers.ending():
            return ending
        peers.add_to(f"alive/{peers.run}", str(peers.rank))
        if not peers.wait(peers.ending, timeouts.NEWS) and not peers.claim("vanished"):
            peers.wait(peers.ending, timeouts.NEWS)
        if ending := peers.ending():
            return ending
        missing = set(range(peers.world_size)) - set(map(int, peers.items_of(f"alive/{peers.run}")))
        evidence = f"rank {peers.rank} got {summarise(error, limit=160)}"
        return peers.end(Ending((hang_findings.ranks_vanished(missing, evidence),))) if missing else None
    except StoreLost as lost:
        return hang_findings.STORE_CLOSED if lost.closed else None
