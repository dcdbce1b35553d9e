"""Lists and replays the spool files in `set-aside/`."""

from fastapi import APIRouter
from pydantic import BaseModel

from threadledger.api.authorization import ServerOperator
from threadledger.api.dependencies import SetAsideReplayerDep
from threadledger.governance.erasure.set_aside_replay import ReplayRequest, SetAsideFile

router = APIRouter(prefix="/api/v1/set-aside", tags=["ledger"])


class SetAsideFiles(BaseModel):
    items: list[SetAsideFile]


@router.get("")
def list_set_aside_files(replayer: SetAsideReplayerDep, _: ServerOperator) -> SetAsideFiles:
    """This server's files, and how many records of each can be replayed."""
    return SetAsideFiles(items=replayer.list_files())


@router.post("/replay")
def replay_set_aside_files(
    replayer: SetAsideReplayerDep, caller: ServerOperator, request: ReplayRequest | None = None
) -> SetAsideFiles:
    """Stores each readable record that is missing, once, and deletes the files that have nothing left to recover."""
    return SetAsideFiles(items=replayer.replay_files(request or ReplayRequest(), caller.actor))
