"""Score a feature file under CMC, FSP and VSP."""

import argparse

from reid_jax.commands.options import names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Options that are not given keep the library's defaults.
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add("features", metavar="FEATURES", help="an .npz feature file, or layumi's .mat")
    add("--protocols", type=names, help="default: cmc,fsp,vsp; also single_shot")
    add("--methods", type=names, help="default: single,mean,max,score,max_prob; also adaptive, ...")
    add("--rerank", action="store_true", help="k-reciprocal re-ranking of the CMC row")
    add("--normalize", action="store_true", help="make each crop or track unit length first")
    add("--json", metavar="OUT", default=None, help="also write the results here")
    add("--seed", type=int, help="chooses among a person's query images in one camera")
    add("--by-crop", dest="tracks", action="store_false", help="even if the file has tracks")
    add("--frames-per-track", type=int, metavar="N", help="evenly spaced (default: all)")
    add("--keep-same-camera", dest="exclude_same_camera", action="store_false", help="under CMC")
    add("--gallery-cameras", type=int, metavar="N", help="in each FSP gallery (default: 1)")
    add("--any-gallery-camera", action="store_true", help="a person need be in only one of them")
    add("--more-views", action="store_true", help="fill the gaps in the queries with gallery crops")
    add("--max-query-cameras", type=int, metavar="N", help="a cap for sparse networks")
    add("--min-people", type=int, metavar="N", help="drop trials with fewer")
    add("--cameras", type=names, help="keep FSP and VSP to these")
    add("--shared-people", type=int, metavar="N", help="or to the most cameras that share N people")


def execute(args: argparse.Namespace) -> None:
    from reid_jax import files, outputs
    from reid_jax.evaluation.score import score_with_sums
    from reid_jax.report.protocol_sections import protocol_finding, protocol_sections, run_notes
    from reid_jax.report.sections import as_text

    options = {key: value for key, value in vars(args).items() if key != "json"}
    outputs.check(args.json, outputs.RESULTS, args.features)
    results, sums = score_with_sums(**options)
    if args.json:
        files.write_json(args.json, results)
    sections = protocol_sections(sums, results["rows"], results["summary"])
    print(as_text(protocol_finding(sums, results["rows"]), run_notes(results["meta"]), sections))
