"""The feature file: the boundary between images and everything that ranks them."""

import dataclasses
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reid_jax import files
from reid_jax.errors import UserError, check_version, left_out_note, listed
from reid_jax.labels import as_labels, as_text
from reid_jax.progress import note
from reid_jax.times import as_seconds, check_unit

FORMAT_VERSION = 1
SPLITS = ("train", "query", "gallery")
JUNK = "-1"
UNKNOWN = ""
MAGNITUDES = (1e-15, 1e15)  # Of the largest feature. Beyond them, float32 cannot hold squares.
CHECKSUM_DIGITS = 16  # Of a SHA-256, in hexadecimal.

Rows = np.ndarray | slice


def unit_length(features: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...d,...d->...", features, features))
    return features / np.maximum(lengths[..., None], 1e-30)


@dataclass(frozen=True)
class Crops:
    """Features [crops, width], and what is known of each crop. Labels are text."""

    features: np.ndarray
    camera: np.ndarray
    person: np.ndarray | None = None
    time: np.ndarray | None = None  # Seconds; NaN where unknown.
    path: np.ndarray | None = None
    held_out: np.ndarray | None = None  # True for people whom the backbone never saw.
    track: np.ndarray | None = None
    checksum: np.ndarray | None = None  # Of the picture's file, as it was when embedded.

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: Rows) -> Crops:
        return Crops(**{name: column[rows] for name, column in self.columns().items()})

    def __add__(self, other: Crops) -> Crops:
        """Join two sets of crops, keeping the columns that both have."""
        ours, theirs = self.columns(), other.columns()
        return Crops(
            **{key: np.concatenate([ours[key], theirs[key]]) for key in ours if key in theirs}
        )

    def columns(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in vars(self).items() if column is not None}

    @property
    def people(self) -> np.ndarray:
        if self.person is None:
            raise UserError("These crops have no `_person` array, and this step needs labels.")
        return self.person

    def checked(self, prefix: str = "The crops' `") -> Crops:
        """Return the crops with every array converted, or say what is wrong with one."""
        return _checked(self.columns(), prefix)

    def anonymous(self) -> Crops:
        """Return what a fusion method may see: no person, and no path that could name one."""
        return Crops(self.features, self.camera, time=self.time)

    def with_features(self, features: np.ndarray) -> Self:
        return dataclasses.replace(self, features=features)

    def fingerprint(self) -> str:
        labels = [None if self.person is None else self.person.tolist(), self.camera.tolist()]
        return files.digest(np.ascontiguousarray(self.features).data, *labels)


@dataclass(frozen=True)
class FeatureSet:
    splits: Mapping[str, Crops]
    name: str = "the features"  # For messages.
    model: str = ""  # The fingerprint of the model that made them, if reid-jax did.
    root: str = ""  # The folder that paths are relative to.
    notes: tuple[str, ...] = ()  # What was left out in reading them.

    def __getitem__(self, split: str) -> Crops:
        if split not in self.splits:
            raise UserError(f"{self.name} has no `{split}_features` array, and this step needs it.")
        return self.splits[split]

    def labelled(self, split: str) -> Crops:
        if self[split].person is None:
            raise UserError(f"{self.name} has no `{split}_person` array, and this step needs it.")
        # Unlabelled gallery crops are ranked but never sought. A query would match them all.
        if split == "query" and len(rows := np.flatnonzero(self[split].people == UNKNOWN)):
            raise UserError(
                f"{self.name}: `query_person` is empty in rows {listed(rows)}, so they cannot be "
                "scored. Label them, or leave them out."
            )
        return self[split]

    def normalized(self) -> Self:
        """Return the set with every feature at unit length."""
        splits = {name: c.with_features(unit_length(c.features)) for name, c in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def with_more_views(self, seed: int) -> Self:
        """Move a gallery crop to the queries wherever a sought person has none in its camera."""
        query, gallery = self.labelled("query"), self.labelled("gallery")
        known = set(zip(query.people.tolist(), query.camera.tolist()))
        sought = np.random.default_rng(seed).permutation(
            np.isin(gallery.people, query.people).nonzero()[0]
        )
        rows = dict(
            zip(zip(gallery.people[sought].tolist(), gallery.camera[sought].tolist()), sought)
        )
        more = np.array(sorted(row for key, row in rows.items() if key not in known), int)
        rest = gallery[np.delete(np.arange(len(gallery)), more)]
        splits = {**self.splits, "query": query + gallery[more], "gallery": rest}
        return dataclasses.replace(self, splits=splits)

    def training(self, *, held_out: bool) -> Crops | None:
        """Return the training people whom the backbone saw, or those it did not, if any."""
        train = self.splits.get("train")
        if train is None or train.person is None:
            return None
        unseen = False if train.held_out is None else train.held_out
        rows = (train.person != UNKNOWN) & (unseen == held_out)
        if not rows.any():
            return None
        return train if rows.all() else train[rows]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], name: str = "the features") -> Self:
        """Check arrays that are named as in a feature file, and drop junk."""
        check_version(name, arrays.get("format_version", 1), FORMAT_VERSION)
        if "gallery_features" not in arrays:
            raise UserError(
                f"{name} has no `gallery_features` array. It holds: {listed(arrays) or 'nothing'}."
            )
        present = [split for split in SPLITS if f"{split}_features" in arrays]
        keys = [f"{s}_{field.name}" for s in present for field in dataclasses.fields(Crops)]
        unused = [key for key in arrays if key not in (*keys, "format_version", "model", "root")]
        splits, notes = {}, [left_out_note("unused array(s)", unused)] if unused else []
        for split in present:
            splits[split], junk = _without_junk(_read_split(arrays, split, name), split, name)
            notes += [left_out_note(f"junk {split} row(s), of person -1", junk)] if junk else []
        widths = {f"`{split}_features`": crops.features.shape[1] for split, crops in splits.items()}
        if len(set(widths.values())) > 1:
            found = ", ".join(f"{key} is {width} wide" for key, width in widths.items())
            raise UserError(f"{name}: {found}. Embed every split with the same model.")
        if "format_version" not in arrays:  # reid-jax itself writes seconds.
            _check_times(splits.values(), name)
        model, root = (str(arrays.get(key, "")) for key in ("model", "root"))
        return cls(splits, name, model, root, tuple(notes))

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a feature file, or the `.mat` of layumi's Person_reID_baseline_pytorch."""
        source = files.absolute(path)
        if not source.exists() or source.is_dir():
            raise UserError(f"{path} is not a file. Give a feature file (.npz or .mat).")
        with source.open("rb") as file:
            read = _read_mat if source.suffix.lower() == ".mat" else read_npz
            features = cls.from_arrays(read(file, str(path)), str(path))
        for message in features.notes:
            note(f"{path}: {message}")
        return features

    def save(self, path: files.PathLike) -> None:
        arrays: dict[str, Any] = {
            f"{split}_{name}": column
            for split, crops in self.splits.items()
            for name, column in crops.columns().items()
        }
        with files.replacing(path) as file:
            np.savez(
                file, format_version=FORMAT_VERSION, model=self.model, root=self.root, **arrays
            )


def read_npz(file: Any, name: object) -> dict[str, np.ndarray]:
    arrays, key = {}, ""
    try:
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        for key in archive:
            arrays[key] = archive[key]
    except ValueError as error:
        raise UserError(
            f"{name}: cannot read `{key}` ({error}). Store numbers or text, never Python objects."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{name} is not a whole .npz file: it is cut off, damaged or of another kind. "
            "Copy it again, or make it again."
        ) from error
    return arrays


def _read_mat(file: Any, name: str) -> dict[str, np.ndarray]:
    import scipy.io

    try:
        content = scipy.io.loadmat(file)
    except Exception as error:  # SciPy raises many kinds for a damaged file.
        raise UserError(f"{name} cannot be read ({error}). Save it again, with -v7.") from error
    names = {
        f"{split}_{theirs}": f"{split}_{ours}"
        for split in ("query", "gallery")
        for theirs, ours in (("f", "features"), ("label", "person"), ("cam", "camera"))
    }
    if missing := [key for key in names if key not in content]:
        raise UserError(f"{name} lacks {listed(missing)}.")
    arrays = {names.get(key, key): array for key, array in content.items() if key[:2] != "__"}
    for key in names.values():
        if arrays[key].dtype == object:  # A cell array holds an array of its own for each label.
            arrays[key] = np.array([" ".join(map(str, cell.flat)) for cell in arrays[key].flat])
    return arrays


def _read_split(arrays: Mapping[str, Any], split: str, name: str) -> Crops:
    keys = {field.name: f"{split}_{field.name}" for field in dataclasses.fields(Crops)}
    columns = {column: arrays[key] for column, key in keys.items() if key in arrays}
    return _checked(columns, f"{name}: `{split}_")


def _check_times(splits: Iterable[Crops], name: str) -> None:
    try:
        check_unit(np.concatenate([[], *(c.time for c in splits if c.time is not None)]))
    except ValueError as error:
        raise UserError(f"{name}: its `_time` arrays cannot be read: {error}.") from error


def _without_junk(crops: Crops, split: str, name: str) -> tuple[Crops, list[int]]:
    if crops.person is None or not (junk := crops.person == JUNK).any():
        return crops, []
    if junk.all():
        raise UserError(
            f"{name}: `{split}_person` is -1 (junk) throughout. "
            "Leave it out if the crops are unlabelled."
        )
    return crops[~junk], np.flatnonzero(junk).tolist()


def _checked(arrays: Mapping[str, Any], prefix: str) -> Crops:
    def fault(column: str, cause: str) -> UserError:
        return UserError(f"{prefix}{column}` {cause}")

    features = np.asarray(arrays["features"])
    if features.ndim != 2 or not features.size or features.dtype.kind not in "biuf":
        found = f"{features.dtype} of shape {features.shape}"
        raise fault("features", f"is {found}; it must be numbers of shape [crops, width].")
    features = features.astype(np.result_type(features.dtype, np.float32), copy=False)
    largest = np.maximum(features.max(), -features.min())
    if not np.isfinite(largest):
        bad = np.flatnonzero(~np.isfinite(features).all(axis=1))
        raise fault("features", f"has NaN or infinity in rows {listed(bad)}. Check the extractor.")
    if largest and not MAGNITUDES[0] < largest < MAGNITUDES[1]:
        cause = f"reaches {largest:.0e}, where distances cannot be computed. Scale it to near 1."
        raise fault("features", cause)
    if "camera" not in arrays:
        raise fault("camera", "is missing. Add each crop's camera.")

    readers = {"time": as_seconds, "held_out": _flag, "path": as_text, "checksum": as_text}
    columns = {}
    for column in (name for name in arrays if name != "features"):
        values = np.asarray(arrays[column]).reshape(-1)
        if len(values) != len(features):
            raise fault(column, f"has {len(values)} entries for {len(features)} features.")
        try:
            columns[column] = readers.get(column, as_labels)(values)
        except ValueError as error:
            raise fault(column, f"cannot be read: {error}.") from error
    return Crops(features, **columns)


def _flag(flags: np.ndarray) -> np.ndarray:
    if not np.isin(flags, (0, 1)).all():
        raise ValueError("it must hold True or False for each row")
    return flags.astype(bool)
