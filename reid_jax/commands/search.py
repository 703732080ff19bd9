"""Rank a gallery for one or several images of a person."""

import argparse
import json

from reid_jax.commands import options

COLUMNS = ("rank", "person", "camera", "path", "distance", "match")
WORDS: dict[object, str] = {None: "", True: "yes", False: "no"}
VERDICTS = {
    None: 'There are too few held-out strangers to calibrate "no match".',
    True: "A match is a lead, not an identification.",
    False: "No match: nothing is near enough to stand out from strangers.",
}
BORROWED = "\nThe threshold comes from the training data. Other cameras give more false matches."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="several are fused")
    options.add_gallery(parser)
    parser.add_argument("--camera", help="search only this one")
    parser.add_argument("--top", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--format", choices=("table", "json", "csv"), default="table")
    parser.add_argument("--strip", metavar="PNG", help="also write the matches as a picture")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import devices, files
    from reid_jax.data import images
    from reid_jax.data.dataset import Folder
    from reid_jax.report.sections import Table
    from reid_jax.report.strips import picture_strip
    from reid_jax.retrieval.run import Run, image_folder

    files.check_not_input(args.strip, *args.images)
    devices.cache_compiled_code()
    run = Run.load(args.model)
    features = run.features(args.gallery)
    gallery = run.gallery(features, args.false_match_rate)
    search = run.search(args.images, gallery, args.method)
    hits = search.rank(args.camera, args.top)
    if args.strip:
        folder = image_folder(features, args.root)
        found = [folder.open(str(hit.path)) for hit in hits]
        strip = picture_strip([Folder("").open(path) for path in args.images], found)
        files.write(args.strip, images.encode(strip, "PNG"))

    threshold = search.threshold(args.camera)
    calibration = (
        None if threshold is None else "training data" if gallery.borrowed else "this data"
    )
    rows = [
        [hit.rank, hit.person, hit.camera, hit.path, round(hit.distance, 4), hit.match]
        for hit in hits
    ]
    if args.format == "json":
        answer = {
            "method": search.method,
            "match": hits[0].match,
            "threshold": threshold,
            "calibrated_on": calibration,
            "hits": [dict(zip(COLUMNS, row)) for row in rows],
        }
        print(json.dumps(answer, indent=1, ensure_ascii=False))
    elif args.format == "csv":
        print(files.csv_text([COLUMNS, *rows]), end="")
    else:
        body = [[*(cell or "" for cell in row[:4]), f"{row[4]:.4f}", WORDS[row[5]]] for row in rows]
        verdict = VERDICTS[hits[0].match] + BORROWED * (calibration == "training data")
        print(Table(f"Nearest crops, by {search.method}", COLUMNS, body, verdict))
