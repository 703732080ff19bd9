"""Open the operator's console."""

import argparse
import os

from reid_jax.commands import options
from reid_jax.errors import UserError, import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_gallery(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--token", default=os.environ.get("REID_JAX_TOKEN", ""), help="or set REID_JAX_TOKEN")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name of this host",
    )
    add("--log", metavar="SQLITE", help="where searches are kept (default: beside the gallery)")
    add("--study", action="store_true", help="alternate searches with and without fusion")
    add("--open", action="store_true", help="open a browser")


def execute(args: argparse.Namespace) -> None:
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "console")
    from reid_jax import devices, outputs
    from reid_jax.console.access import Access
    from reid_jax.console.server import serve
    from reid_jax.console.service import ConsoleService
    from reid_jax.progress import note
    from reid_jax.retrieval.site import open_site

    outputs.check(args.log, outputs.LOG, args.gallery)
    access = Access(args.host, args.token, tuple(args.allow_host))
    devices.cache_compiled_code()
    site = open_site(args.model, args.gallery, args.root, args.false_match_rate)
    if site.gallery.pictures is None:
        raise UserError(options.NO_PICTURES)
    service = ConsoleService(site, args.log, args.method, args.study)
    for shortfall in site.gallery.shortfalls(service.method or site.gallery.default_method):
        note(shortfall)
    serve(service, access, args.port, args.open)
