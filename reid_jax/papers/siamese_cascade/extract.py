"""Turns videos into a CSV data set of silhouettes and masks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from reid_jax import files, outputs
from reid_jax.data import images
from reid_jax.data.layouts import table
from reid_jax.data.layouts.listing import HIDDEN, paths_below
from reid_jax.data.records import Record, Records
from reid_jax.errors import UserError, check_utf8, import_extra, left_out_note, listed
from reid_jax.footage.video import SUFFIXES, Video, is_video
from reid_jax.papers.siamese_cascade.silhouettes import Track, tracks
from reid_jax.progress import progress_bar


class Clip(NamedTuple):
    path: files.Path
    camera: str
    person: str  # Empty where the clip may hold many.
    split: str


def extract(sources: Sequence[str], out: files.Path) -> tuple[Records, list[str]]:
    """Return the records, and notes on what was left out.

    Each source is one camera: a video, or a folder of videos that are named by person. The first
    camera is the gallery, as at an entry. The others give the queries.
    """
    for module in ("av", "cv2"):  # Now, so that their absence is not taken for a clip's fault.
        import_extra(module, "video")
    notes: list[str] = []
    cameras = [
        _clips(source, "query" if index else "gallery", notes)
        for index, source in enumerate(sources)
    ]
    if len({clips[0].camera for clips in cameras}) < len(cameras):
        raise UserError(f"Two of {listed(sources)} have one name. Give each camera its own.")
    clips = [clip for clips in cameras for clip in clips]
    with outputs.filling(out) as folder, progress_bar("extracting", len(clips), "video") as bar:
        rows_by_clip = []
        for clip in clips:
            rows_by_clip.append(list(_extract(clip, folder, notes)))
            bar.update()
        records = Records.of(row for rows in rows_by_clip for row in rows)
        if not len(records):
            raise UserError("\n".join(notes))
        table.write(folder / table.DEFAULT_NAME, records)
    return records, [f"Took {sum(map(bool, rows_by_clip)):,} of {len(clips):,} video(s).", *notes]


def _clips(source: str, split: str, notes: list[str]) -> list[Clip]:
    path = files.absolute(source)
    if files.is_remote(source) or not path.exists():
        raise UserError(
            f"{source} is not a local file or folder. Give a video, or a folder of them."
        )
    clips = [Clip(path, path.stem, "", split)]
    if path.is_dir():
        found = {name: _is_clip(name) for name in paths_below(path)}
        videos = [path / name for name in found if found[name]]
        clips = [Clip(video, path.name, video.stem, split) for video in videos]
        if not clips:
            raise UserError(f"{source} holds no videos ({listed(SUFFIXES, 30)}).")
        if rest := [name for name in found if not found[name]]:
            notes.append(left_out_note(f"file(s) in {source}: not videos, or in subfolders", rest))
    for clip in clips:
        check_utf8(str(clip.path))
    return clips


def _is_clip(path: str) -> bool:
    return is_video(path) and "/" not in path and not HIDDEN.search(path)


def _extract(clip: Clip, out: files.Path, notes: list[str]) -> Iterator[Record]:
    for number, track in enumerate(_walkers(clip, notes), 1):
        name = clip.path.name if clip.person else f"{clip.camera}_{number:03}"
        for sighting in track.sightings:
            path, mask = (
                f"{kind}/{clip.camera}/{name}/{sighting.frame:06}.png"
                for kind in ("silhouettes", "masks")
            )
            for target, pixels in ((path, sighting.silhouette), (mask, sighting.mask)):
                files.write(out / target, images.encode(Image.fromarray(pixels), "PNG"))
            time = round(sighting.time, 3)
            yield Record(path, clip.person or name, clip.camera, clip.split, time, name, mask)


def _walkers(clip: Clip, notes: list[str]) -> Iterator[Track]:
    """Yield a clip's tracks. One that gives none is noted, and does not stop the others."""
    count, longest = 0, Track([])
    try:
        video = Video(str(clip.path))
        for track in tracks(video):
            count += 1
            longest = max(longest, track, key=lambda each: len(each.sightings))
            if not clip.person:
                yield track
    except UserError as error:
        notes.append(str(error))
        return
    notes += video.notes
    if not count:
        notes.append(
            f"No walker was found in {clip.path}, at {video.rate:.3g} frames a second. It needs a "
            "fixed camera, and a person who moves and is in view from head to foot in three frames."
        )
    elif clip.person:
        yield longest
        if count > 1:
            notes.append(
                f"Left out {count - 1:,} of the {count:,} tracks in {clip.path}. In a folder, a "
                "video gives only its longest, as the person that it is named for. To keep every "
                "track, give the video itself."
            )
