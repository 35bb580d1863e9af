"""The columns of a rollouts file, which has a row for each trajectory."""

import pyarrow as pa

_IDS = pa.list_(pa.int32())
# A turn is a stretch of the conversation. One that the environment wrote has no version.
_TURN = pa.struct({"text": pa.string(), "version": pa.int64(), "step": pa.int32(), "replica": pa.string()})
_SPAN = pa.struct({"start": pa.int32(), "end": pa.int32(), "version": pa.int64(), "replica": pa.string()})
_REPLY = pa.struct({"text": pa.string(), "token_ids": _IDS, "prompt_end": _IDS})

FIGURES = pa.schema(
    {
        "step": pa.int32(),
        "group": pa.int32(),
        "sample": pa.int32(),
        "dataset": pa.string(),
        "row": pa.int64(),
        "role": pa.string(),
        "dropped": pa.string(),
        "reward": pa.float64(),
        "reward_parts": pa.map_(pa.string(), pa.float64()),
        "advantage": pa.float64(),
        "scored_by": pa.string(),
        "scored_at": pa.struct({"step": pa.int32(), "total_steps": pa.int32()}),
        "failed": pa.bool_(),
        "stop_reason": pa.string(),
        "length": pa.int32(),
        "replies": pa.int32(),
        "forks": pa.int32(),
        "tool_calls": pa.int32(),
        "spans": pa.list_(_SPAN),
        "began": pa.timestamp("ms", tz="UTC"),
        "seconds": pa.float64(),
    }
)
# These are null in a step that has lost its text.
TEXTS = pa.schema(
    {
        "question": pa.string(),
        "ground_truth": pa.string(),
        "prompt": pa.string(),
        "response": pa.string(),
        "failure": pa.string(),
        "turns": pa.list_(_TURN),
        "messages": pa.string(),
        "prompt_digest": pa.string(),
        "prompt_ids": _IDS,
        "token_ids": _IDS,
        "last_reply": _REPLY,
    }
)
SCHEMA = pa.schema([*FIGURES, *TEXTS])
WITHOUT_TEXT = {b"baton.text": b"none"}  # The metadata of such a file.
