"""A project's `recordings.json`: the id, name, scenes and split that each recording was given once."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import chain, count
from math import ceil
from pathlib import Path

from msgspec import Struct, structs

from dopplerlens.core.datasets.records import Scene, SceneOrigin
from dopplerlens.core.datasets.signatures import RecordingSignature, match_recordings
from dopplerlens.core.utils.documents import read_document
from dopplerlens.core.utils.files import compute_digest

FILE = "recordings.json"
_FORMAT = 1
_VAL_FRACTION = 0.2


class StoredScene(Struct, omit_defaults=True):
    id: str
    part: int = 0  # its number in a recording that is cut into scenes
    first_frame: str = ""  # frame names, as they were when the recording was cut
    last_frame: str = ""
    split: str = ""  # empty where the dataset has an official one


class StoredRecording(Struct):
    signature: RecordingSignature
    scenes: list[StoredScene] = []
    rank: int | None = None  # see `SceneOrigin`

    def apply_to(self, scene: Scene, stored_scene: StoredScene) -> Scene:
        """Return `scene` with its origin, and with the stored split unless it has an official one."""
        assert self.rank is not None
        origin = SceneOrigin(self.signature, (stored_scene.first_frame, stored_scene.last_frame), self.rank)
        return structs.replace(scene, split=scene.split or stored_scene.split, origin=origin)


class RecordingRegistry(Struct):
    """Entries are never removed, so a recording that returns has its verdicts and its split again."""

    format: int = _FORMAT
    kind: str = ""  # `kind` and `sweeps` are those of the `DatasetSignature`
    sweeps: str = ""
    migrated: bool = False  # from a project that identified a log by its first sweep alone
    recordings: list[StoredRecording] = []
    unlinked_names: list[str] = []  # recording names in migrated verdicts that no entry is known to have
    probed_names: list[str] = []  # of the entries whose labels have been compared with those verdicts

    @property
    def signatures(self) -> list[RecordingSignature]:
        return [recording.signature for recording in self.recordings]

    def get_absent_names(self) -> list[str]:
        """Return those of `unlinked_names` that no entry has."""
        return sorted(set(self.unlinked_names) - {signature.name for signature in self.signatures})

    def add_recordings(self, signatures: Sequence[RecordingSignature]) -> list[StoredRecording]:
        """Return the entry of each signature, adding those that are new.

        An entry keeps its id and its name, since frame ids and therefore verdicts contain the name.
        """
        matches = match_recordings(self.signatures, signatures, similar=True)
        ids = {signature.id for signature in self.signatures}
        names = {signature.name.lower() for signature in self.signatures}
        entries = []
        for index, signature in enumerate(signatures):
            if index in matches:
                entry = self.recordings[matches[index]]
            else:
                entry = StoredRecording(RecordingSignature(_allocate_unique_name(signature.id, ids), ""))
                self.recordings.append(entry)
            name = entry.signature.name or _allocate_unique_name(signature.name, names)
            entry.signature = structs.replace(signature, id=entry.signature.id, name=name)
            entries.append(entry)
        return entries

    def rename_recordings(self, renames: Mapping[str, str]) -> None:
        """Apply `renames`, from old name to new. Another entry that has a new name gets a numeric suffix."""
        names = {name.lower() for name in (*renames.values(), *(entry.name for entry in self.signatures))}
        for entry in self.recordings:
            if (name := entry.signature.name) in renames or name in renames.values():
                new_name = renames.get(name) or _allocate_unique_name(name, names)
                entry.signature = structs.replace(entry.signature, name=new_name)

    def assign_ranks(self, recordings: Sequence[StoredRecording]) -> None:
        ranks = count(sum(recording.rank is not None for recording in self.recordings))
        unranked_recordings = [recording for recording in recordings if recording.rank is None]
        for recording in sorted(
            unranked_recordings, key=lambda recording: compute_digest(recording.scenes[0].id)
        ):
            recording.rank = next(ranks)

    def register_scenes(self, scenes: Sequence[Scene], simulations: Mapping[str, str]) -> list[Scene]:
        """Register scenes that are each a whole recording, and fill in the splits that are empty.

        `simulations` maps the ids of simulated scenes to `RecordingSignature.simulation`.
        """
        entries = self.add_recordings(
            [RecordingSignature(scene.id, scene.name, simulations.get(scene.id, "")) for scene in scenes]
        )
        pairs = list(zip(scenes, entries, strict=True))
        for scene, entry in pairs:
            entry.scenes = entry.scenes or [StoredScene(scene.id)]
        self.assign_ranks(entries)
        assign_splits([entry for scene, entry in pairs if not scene.split])
        return [entry.apply_to(scene, entry.scenes[0]) for scene, entry in pairs]


def _allocate_unique_name(text: str, reserved: set[str]) -> str:
    """Return `text`, with a numeric suffix if necessary, and add it to `reserved` in lower case."""
    candidates = chain([text], (f"{text}+{number}" for number in count(2)))
    unique_text = next(candidate for candidate in candidates if candidate.lower() not in reserved)
    reserved.add(unique_text.lower())
    return unique_text


def assign_splits(recordings: Sequence[StoredRecording]) -> None:
    """Assign a split to each scene that has none. The scenes of a recording share one, unless it is alone."""
    if len(recordings) == 1:
        scenes = recordings[0].scenes
        splits = assign_holdout_splits({scene.id: scene.split for scene in scenes})
        for scene in scenes:
            scene.split = splits[scene.id]
        return
    # A recording with scenes in both splits counts as train.
    splits = assign_holdout_splits(
        {
            recording.signature.id: min(filter(None, (scene.split for scene in recording.scenes)), default="")
            for recording in recordings
        }
    )
    for recording in recordings:
        for scene in recording.scenes:
            scene.split = scene.split or splits[recording.signature.id]


def read_registry(project_directory: Path) -> RecordingRegistry | None:
    if not (path := project_directory / FILE).exists():
        return None
    return read_document(path, RecordingRegistry, _FORMAT, "Restore it from a backup: it holds the splits.")


def assign_holdout_splits(splits: Mapping[str, str]) -> dict[str, str]:
    """Fill the empty values of `splits` with `train` or `val`, so that about a fifth of all is `val`.

    The hash of each key determines the order, so every copy of a dataset gets the same splits.
    """
    # The first assignment rounds up, as before splits were stored, so that an older project keeps its split.
    round_count = round if any(splits.values()) else ceil
    val_count = max(round_count(len(splits) * _VAL_FRACTION), 1) if len(splits) > 1 else 0
    missing_count = val_count - list(splits.values()).count("val")
    new_ids = sorted(
        (key for key in splits if not splits[key]), key=lambda key: sha256(key.encode()).digest()
    )
    return {**splits} | {
        key: "val" if index < missing_count else "train" for index, key in enumerate(new_ids)
    }
