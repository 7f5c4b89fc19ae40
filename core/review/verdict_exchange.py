"""Export the verdict log to a JSON file, and merge such a file from another reviewer."""

import codecs
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import batched
from operator import attrgetter
from pathlib import Path

import msgspec
from msgspec import Raw, Struct, structs

from dopplerlens.core.datasets.registry import read_registry
from dopplerlens.core.datasets.signatures import RecordingSignature, map_recording_names
from dopplerlens.core.geometry.velocity import MOTION_NAMES
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.labels import is_scene_id
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, read_user_bytes
from dopplerlens.core.utils.input_limits import MAX_TABLE_BYTES
from dopplerlens.core.verdicts.log_storage import LOG_FORMAT
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite
from dopplerlens.core.verdicts.pixel_verdicts import MAX_SPEED_MPS
from dopplerlens.core.verdicts.scene_answers import check_answer, check_field, compute_scene_review_status
from dopplerlens.core.verdicts.schema import (
    Verdict,
    get_active_verdicts,
    get_review_status,
    parse_group_event_id,
    parse_label_frame_id,
)

_MAX_MAGNITUDE = 1e9  # of any numeric field; larger values indicate a corrupt file
_EVENTS_PER_WRITE = 10_000
_get_numeric_fields = attrgetter("judged_u", "judged_v", "judged_mps", "speed_mps", "judged_answer", "answer")
_decode_event = msgspec.json.Decoder(Verdict).decode


class _ExchangeFile[Event](Struct):
    dopplerlens_verdicts: int  # the format's version
    events: list[Event]
    recordings: list[RecordingSignature] = []  # of a custom log, whose frame ids start with their names


class _VersionHeader(Struct):
    dopplerlens_verdicts: int


class MergeResult(Struct, frozen=True):
    """Counts of events and labels. The field names are the JSON keys of `review merge`."""

    added: int
    already_here: int  # events that the log had before
    conflicts: int  # in the whole project

    @property
    def text(self) -> str:
        details = f"{self.already_here:,} were here already. Labels in conflict: {self.conflicts:,}"
        return f"Merged {self.added:,} events; {details}."


def export_verdicts(project: Project, output_path: Path) -> int:
    """Write every event of the verdict log to `output_path`, and return the event count."""
    events = project.verdicts.get_all_events()
    output_path = project.check_output_location(output_path)
    if not _is_contained_in(output_path, events):
        check_safe_to_overwrite(output_path)
    registry = read_registry(project.folder)
    recordings = [signature for signature in registry.signatures if signature.sweeps] if registry else []
    prefix, suffix = msgspec.json.encode(_ExchangeFile(LOG_FORMAT, [], recordings)).split(b"[]", 1)
    with atomic_write(output_path) as temporary_path, temporary_path.open("wb") as file:
        file.write(prefix + b"[")
        for batch_index, batch in enumerate(batched(events, _EVENTS_PER_WRITE)):
            file.write(b"," * bool(batch_index) + msgspec.json.encode(batch)[1:-1])
        file.write(b"]" + suffix)
    return len(events)


def _is_contained_in(path: Path, events: Iterable[Verdict]) -> bool:
    """Return whether `path` is an exchange file whose events are all in `events`, so none would be lost."""
    with suppress(UserError, msgspec.DecodeError, RecursionError, UnicodeError):
        missing = {hash(_decode_event(event)) for event in _read_exchange_file(path).events}
        missing.difference_update(map(hash, events))
        return not missing
    return False


def merge_verdicts(project: Project, path: Path) -> MergeResult:
    """Add the events in `path` atomically. A label that reviewers judged differently is in conflict."""
    exchange_file = _read_exchange_file(path)
    log = project.verdicts
    decode = _create_decoder(project, exchange_file.recordings)
    _check_events(project, path, exchange_file.events, decode)
    added_count = log.merge_events(map(decode, exchange_file.events))
    event_count = len(exchange_file.events)
    del exchange_file  # frees the file's contents
    pixel_histories = (
        history for history in log.iter_multi_event_histories() if not is_scene_id(history[0].label_id)
    )
    conflict_count = sum(
        get_review_status(get_active_verdicts(history)) == "conflict" for history in pixel_histories
    )
    conflict_count += len(
        compute_scene_review_status(project.dataset, log.get_source_verdicts("scene")).conflicts
    )
    return MergeResult(added_count, event_count - added_count, conflict_count)


def _create_decoder(project: Project, recordings: list[RecordingSignature]) -> Callable[[Raw], Verdict]:
    """Return a decoder that replaces the names of the file's `recordings` with those in `project`."""
    project_recordings = {scene.origin.recording for scene in project.dataset.scenes if scene.origin}
    name_mapping = map_recording_names(recordings, sorted(project_recordings, key=attrgetter("name")))

    def decode_and_rename(raw_event: Raw) -> Verdict:
        event = _decode_event(raw_event)
        label_id = LabelId.from_string(event.label_id)
        name, _, frame_name = label_id.frame.partition("/")
        if (new_name := name_mapping.get(name, name)) is None:
            raise UserError(f"It is about the recording {name!r}, whose sweeps this log lacks. Add it first.")
        return structs.replace(event, label_id=str(label_id._replace(frame=f"{new_name}/{frame_name}")))

    return decode_and_rename if any(old != new for old, new in name_mapping.items()) else _decode_event


def _check_events(project: Project, path: Path, events: list[Raw], decode: Callable[[Raw], Verdict]) -> None:
    locate = cache(project.dataset.find_frame)
    for event_number, event in enumerate(events, 1):
        try:
            _validate_event(decode(event), locate)
        except (UserError, msgspec.DecodeError, RecursionError, UnicodeError) as error:
            cause = (
                error
                if isinstance(error, UserError)
                else f"This is not a valid file from `review export`: {error}."
            )
            raise UserError(f"{path}, event {event_number}: {cause} Nothing was merged.") from error


def _read_exchange_file(path: Path) -> _ExchangeFile[Raw]:
    """Read an exchange file, leaving its events encoded: decoding would add twice its size in memory."""
    content = read_user_bytes(path, MAX_TABLE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        if msgspec.json.decode(content, type=_VersionHeader).dopplerlens_verdicts > LOG_FORMAT:
            raise UserError(f"{path} was written by a newer Dopplerlens. Upgrade to merge it.")
        return msgspec.json.decode(content, type=_ExchangeFile[Raw])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UserError(f"{path} is not a valid UTF-8 file from `review export`: {error}.") from error


def _validate_event(event: Verdict, locate: Callable[[str], object]) -> None:
    locate(parse_label_frame_id(event.label_id))
    if parse_group_event_id(event.label_id):
        has_group = event.kind == "correct" and isinstance(event.answer, str)
        if not (event.uuid and event.batch and (event.reverses if event.kind == "undo" else has_group)):
            raise UserError("It is incomplete.")
        return
    is_scene_answer = is_scene_id(event.label_id)
    is_ego = event.label_id.startswith("ego:")
    has_pixel = event.judged_u is not None and event.judged_v is not None
    has_subject = event.judged_answer is not None if is_scene_answer else has_pixel or is_ego
    is_complete = event.uuid and event.batch and (event.reverses if event.kind == "undo" else has_subject)
    if not is_complete or event.motion not in MOTION_NAMES:
        raise UserError("It is incomplete.")
    is_blank = event.answer is None if is_scene_answer else event.speed_mps is None and event.motion is None
    if is_blank and event.kind in ("accept", "correct"):
        raise UserError("It gives no value.")
    for value in _get_numeric_fields(event):
        if value and not isinstance(value, str) and abs(value) > _MAX_MAGNITUDE:
            raise UserError("It holds a number that no label can have.")
    if event.kind == "accept" and event.speed_mps != event.judged_mps:
        raise UserError("It accepts another speed than the one that it judged.")
    if is_scene_answer:
        check_field(key := LabelId.from_string(event.label_id).key)
        if event.kind == "correct":
            check_answer(key, event.answer)
        elif event.answer != (event.judged_answer if event.kind == "accept" else None):
            raise UserError("Its answer does not fit its verdict.")
    if event.kind == "correct" and abs(event.speed_mps or 0) > MAX_SPEED_MPS:
        raise UserError(f"Its speed is beyond {MAX_SPEED_MPS:g} m/s.")
