"""Replay Shardwise and FSDP2 on modelled GPU streams, by the same rules. Nothing here is measured.

Without options: stage 3 of Llama-3-8B on 8 ranks, and on 16 ranks with two replicas.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import replace

from torch import nn
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

from benchmarks.imagined import ENGINES, Job, llama_3_8b, positive, qwen3_30b_a3b
from benchmarks.timeline.replay import Step, replay
from benchmarks.timeline.streams import Network
from benchmarks.training.report import table
from shardwise import ShardwiseError
from shardwise._tools.plan import configuration
from shardwise._tools.plan.hardware import H100, Rates

BUILT_IN = {
    "llama-3-8b": (LlamaForCausalLM, llama_3_8b),
    "qwen3-30b-a3b": (Qwen3MoeForCausalLM, qwen3_30b_a3b),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timeline", description=__doc__)
    add, count, amount = parser.add_argument, positive(int), positive(float)
    known = ", ".join(BUILT_IN)
    add("model", nargs="?", default="llama-3-8b", help=f"{known}, a hub name, or a config.json")
    add("--engines", nargs="+", choices=[*ENGINES, "experts"], default=["fsdp2", "stage3"])
    add("--ranks", type=count, help="in all")
    add("--replicas", type=count, help="with more than one, FSDP2 is HSDP")
    add("--expert-parallel", type=count, help="of the engine 'experts'; by default a whole replica")
    add("--tokens", nargs="+", type=count, default=[4096, 8192], help="for each rank and step")
    add("--sequence", type=count, default=4096, help="more tokens than this make several rows")
    add("--rates", help=f"as for `shardwise plan`, in place of any of these: {H100}")
    add("--bandwidth", nargs="+", type=amount, help="bus GB/s; the link's, and the network's")
    add("--latency", type=amount, help="microseconds a collective; the network's up to its GB/s")
    add("--across", type=amount, help="GB/s of a second link, for the traffic between replicas")
    add("--autocast", action="store_true", help="fp32 weights under autocast, not bf16 weights")
    add("--layers", type=count, help="in place of the configuration's number")
    add("--bucket-mb", type=amount, help="Shardwise's option")
    add("--list", action="store_true", help="every collective of the first row of each engine")
    return parser


def network(
    rates: Rates, bandwidth: float, latency: float | None, across: float | None = None
) -> Network:
    usual = rates.link if bandwidth > rates.network_gb_s else rates.network
    second = network(rates, across, latency) if across else None
    return Network(1e9 * bandwidth, 1e-6 * latency if latency else usual.latency, second)


def builder(name: str, layers: int | None) -> Callable[[], nn.Module]:
    if name in BUILT_IN:
        kind, config = BUILT_IN[name][0], BUILT_IN[name][1]()
    else:
        model = configuration.build(name)
        kind, config = type(model), model.config
        if model.main_input_name != "input_ids" or model.get_output_embeddings() is None:
            raise ShardwiseError(f"{kind.__name__} is no language model, and only those are fed.")
    text = config.get_text_config()
    text.use_cache = False
    text.num_hidden_layers = layers or text.num_hidden_layers
    return lambda: kind(copy.deepcopy(config)).train()


def rows(name: str, steps: list[Step], peers: list[Step] | None) -> list[list[str]]:
    def row(step: Step, peer: Step | None) -> list[str]:
        def gigabytes(field: str) -> str:
            ratio = f" ({getattr(step, field) / getattr(peer, field):.3f}x)" if peer else ""
            return f"{getattr(step, field) / 1e9:.1f}{ratio}"

        phases = " + ".join(f"{1e3 * seconds:.0f}" for seconds in step.exposed)
        return [
            name,
            str(step.tokens),
            f"{step.network.bandwidth / 1e9:g}",
            f"{1e3 * step.seconds:.1f}",
            f"{peer.seconds / step.seconds:.3f}x" if peer else "",
            f"{1e3 * sum(step.exposed):.1f} ({phases})",
            str(len(step.collectives)),
            gigabytes("held_bytes"),
            gigabytes("peak_bytes"),
        ]

    return list(map(row, steps, peers or [None] * len(steps)))


def listing(engine: str, step: Step) -> str:
    body = [
        [kind, f"{nbytes / 1e6:.1f}", *(f"{1e3 * time:.2f}" for time in times)]
        for kind, nbytes, *times in step.collectives
    ]
    return table([engine, "MB", "ready at ms", "starts", "ends"], body)


def compare(job: Job, results: dict[str, list[Step]]) -> str:
    peer = "FSDP2" if job.replicas == 1 else "HSDP"
    header = ["engine", "tokens", "GB/s", "step ms", f"speed against {peer}", "exposed ms"]
    header += ["collectives", "GB after forward", "peak GB"]
    body = rows(peer, results["fsdp2"], None) if "fsdp2" in results else []
    for engine, steps in results.items():
        if engine != "fsdp2":
            body += rows(engine, steps, results.get("fsdp2"))
    return table(header, body)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(arguments)
    if any(tokens > args.sequence and tokens % args.sequence for tokens in args.tokens):
        parser.error(f"more than {args.sequence} tokens must be a multiple of it; see --sequence")
    batches = [(-(-tokens // args.sequence), min(tokens, args.sequence)) for tokens in args.tokens]
    layouts = [(16, 2)] if args.across else [(8, 1), (16, 2)]
    if args.ranks or args.replicas:
        layouts = [(args.ranks or 8 * args.replicas, args.replicas or 1)]
    if args.across and layouts[0][1] == 1:
        parser.error("--across needs --replicas")
    weights = "fp32 weights under autocast" if args.autocast else "bf16 weights"
    try:
        rates = H100.corrected(args.rates or {})
        bandwidths = args.bandwidth or [rates.link_gb_s, rates.network_gb_s]
        networks = [network(rates, each, args.latency, args.across) for each in bandwidths]
        build = builder(args.model, args.layers)
        for ranks, replicas in layouts:
            job = Job(ranks, replicas, args.autocast, bucket_mb=args.bucket_mb)
            divided = replace(job, expert_parallel=args.expert_parallel or ranks // replicas)
            results = {
                engine: replay(
                    engine, build, divided if engine == "experts" else job, batches, networks, rates
                )
                for engine in dict.fromkeys(args.engines)
            }
            layout = f"{ranks} ranks" + (f" in {replicas} replicas" if replicas > 1 else "")
            layout += f" with {args.across:g} GB/s between them" if args.across else ""
            print(f"Modelled, not measured: {args.model}, {layout}, {weights}, fp32 reduction")
            print(f"\n{compare(job, results)}\n", flush=True)
            for engine, steps in results.items() if args.list else ():
                print(f"{listing(engine, steps[0])}\n")
    except ShardwiseError as error:
        parser.error(str(error))
    print("Exposed: the compute stream waits (in forward + backward + update).")


if __name__ == "__main__":
    main()
