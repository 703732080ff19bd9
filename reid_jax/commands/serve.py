"""Open the operator's console, and its HTTP API."""

import argparse
import os
from typing import TYPE_CHECKING

from reid_jax.commands import options
from reid_jax.errors import UserError, import_extra

if TYPE_CHECKING:
    from reid_jax.retrieval.site import Site


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_gallery(parser)
    options.add_detector(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--token", help="or set REID_JAX_TOKEN (default: a new one at each start)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name of this host",
    )
    add("--log", metavar="SQLITE", help="where searches are kept (default: beside the gallery)")
    add("--study", action="store_true", help="compare searches with and without fusion, blind")
    add("--open", action="store_true", help="open a browser")


def execute(args: argparse.Namespace) -> None:
    for module in ("fastapi", "python_multipart", "uvicorn"):
        import_extra(module, "console")
    from reid_jax import devices, outputs
    from reid_jax.console.access import Access, new_token
    from reid_jax.console.server import serve
    from reid_jax.console.service import ConsoleService
    from reid_jax.console.study import NO_FUSION
    from reid_jax.console.watcher import Watcher
    from reid_jax.progress import note

    outputs.check(args.log, outputs.LOG, args.gallery)
    if args.study and args.method == NO_FUSION:
        raise UserError(f"A study compares a method with {NO_FUSION}. Give another --method.")
    token = args.token or os.environ.get("REID_JAX_TOKEN") or new_token()
    access = Access(args.host, token, tuple(args.allow_host))
    devices.cache_compiled_code()
    watcher, detector = (
        Watcher(args.gallery, lambda: _site(args)),
        (args.detector, args.detector_size),
    )
    service = ConsoleService(watcher.open_site(), args.log, args.method, args.study, detector)
    if args.detector:
        service.detector()  # A wrong name is better found now than at the first photo.
    for shortfall in service.snapshot.gallery.shortfalls(
        args.method or service.snapshot.gallery.default_method
    ):
        note(shortfall)
    with watcher.watching(service):
        serve(service, access, args.port, args.open)


def _site(args: argparse.Namespace) -> Site:
    from reid_jax.retrieval.site import open_site

    site = open_site(args.model, args.gallery, args.root, args.false_match_rate)
    if site.gallery.pictures is None:
        raise UserError(options.NO_PICTURES)
    return site
