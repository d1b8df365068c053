"""The launch plan of a row kernel: how many threads, chunks and blocks a row gets."""

from functools import cache

from softfuse.expr import Expr
from softfuse.plan import NO_ROW_ARGUMENTS, Condition, Launch, Plan, aligned, common_fields, divisors, integers
from softfuse.problem import INPUTS, STATS_BYTES, Spec, size_of
from softfuse.rows.config import RowConfig

_SPAN_BYTES = 26 * 1024  # of input and output together, in a packed block
_BLOCK_THREADS = 512
# The most of a spilled row in one block, registers included, if two are to share an SM. One then
# works while the other waits for memory.
_PART_BYTES = "(shared_bytes * 3 // 5)"


def dense(tensor: str, size: int) -> Expr:
    """Whether the rows of every batch follow each other without gaps."""
    tests, extent = [f"{tensor}.column == {size}"], f"{size} * n"
    for member, count in (("row", "m"), ("batch2", "batch2"), ("batch1", "batch1"), ("batch0", "batch0")):
        tests.append(f"({count} == 1 or {tensor}.{member} == {extent})")
        extent += f" * {count}"
    return " and ".join(tests)


def _sizes(spec: Spec) -> dict[str, int]:
    return {"x": size_of(spec.dtype), "out": size_of(spec.out_dtype)}


def whole_vectors(spec: Spec, width: int) -> Expr:
    """Whether every row starts and ends on a vector's boundary."""
    if width == 1:
        return "1"
    tests = [
        f"{t}.column == {size} and {aligned(t, ['row'], min(16, width * size))}" for t, size in _sizes(spec).items()
    ]
    return " and ".join([f"n % {width} == 0", *tests])


def congruent(spec: Spec) -> Expr:
    """Whether x's vectors lie on the same 16-byte boundaries as the output's."""
    members = ("address", "batch0", "batch1", "batch2", "row")
    sizes = _sizes(spec)
    tests = [f"x.column == {sizes['x']}", f"out.column == {sizes['x']}", f"{sizes['x']} == {sizes['out']}"]
    return " and ".join(tests + [f"x.{member} % 16 == out.{member} % 16" for member in members])


@cache
def row_plan(config: RowConfig) -> Plan:
    shape = _packed if config.strategy == "packed" else _long
    definitions, conditions, launches, extra = shape(config)
    # See row_team.cuh.
    team = {
        "warp_lanes": "max(1, 32 // block_rows)" if config.sideways else "min(lanes, 32)",
        "peers": "(warp_lanes - 1) * block_rows" if config.sideways else "warp_lanes - 1",
    }
    if config.strategy != "packed":
        team |= _boards(config)
    if config.whole:
        conditions.append(Condition(whole_vectors(config.spec, config.width), "rows of x and out in whole vectors"))
    if config.fetches:
        conditions.append(Condition(congruent(config.spec), "x aligned as out is"))
    if not config.batched:
        conditions.append(Condition("batch == 1", "evenly spaced rows"))
    if not config.per_row:
        conditions.append(NO_ROW_ARGUMENTS)
    conditions.append(Condition(f"{launches[0].shared_bytes} <= shared_bytes", "a row to fit shared memory"))
    fields = [
        *common_fields(config.spec, *INPUTS[config.spec.op]),
        *divisors("batch_rows", "lanes", "block_rows", "warp_lanes", "parts", "row_length"),
        *integers("rows", "peers", *extra),
    ]
    definitions = {"rows": "batch * m", "batch_rows": "m", "row_length": "n"} | definitions | team
    workspace = f"rows * parts * {STATS_BYTES}" if config.strategy == "split" else "0"
    return Plan(tuple(definitions.items()), tuple(conditions), tuple(fields), launches, workspace_bytes=workspace)


_Shape = tuple[dict[str, Expr], list[Condition], tuple[Launch, ...], tuple[str, ...]]


def _packed(config: RowConfig) -> _Shape:
    sizes = _sizes(config.spec)
    fitting = f"{_SPAN_BYTES} // (n * {sum(sizes.values())} * block_rows)"
    definitions = {
        "lanes": f"min(32, ceil_pow2(ceil_div(n, {config.elements})))",
        "block_rows": f"{config.most_threads} // lanes",
        "parts": "1",
        # Smaller spans where whole ones would leave SMs idle.
        "span_rows": f"block_rows * max(1, min({fitting}, rows // (block_rows * sms * 8)))",
        # The last row's lanes read past its end.
        "input_bytes": f"round_up((span_rows * n + lanes * {config.elements}) * {sizes['x']}, 16) + 16",
    }
    longest = config.elements * (1 if config.alone else 32)
    conditions = [Condition(f"n <= {longest}", f"N <= {longest}")]
    conditions += [Condition(dense(tensor, size), f"dense rows of {tensor}") for tensor, size in sizes.items()]
    shared = f"input_bytes + span_rows * n * {sizes['out']} + 32"
    launch = Launch("softmax_packed_rows", "ceil_div(rows, span_rows)", str(config.most_threads), shared)
    return definitions, conditions, (launch,), ("span_rows", "input_bytes")


def _long(config: RowConfig) -> _Shape:
    size, most = size_of(config.spec.out_dtype), config.most_threads
    boundary = 128 if config.spills or config.strategy == "split" else 16
    ragged = 0 if config.whole else boundary // size - 1  # the most columns before a row's start
    definitions = {"shares": f"ceil_div(n + {ragged}, {config.elements})"}  # of one thread's chunk, in a row
    if config.sideways:
        # 32 rows fill a warp's loads. Fewer leave more room for long ones.
        room = f"largest_cluster * {_PART_BYTES} // (n * {size})" if config.strategy == "held" else "32"
        definitions["side"] = f"min(32, ceil_pow2(rows), max({32 // size}, ceil_pow2({room} + 1) // 2))"
    else:
        definitions["side"] = "1"

    if config.strategy == "split":
        definitions["parts"] = f"min(ceil_div(shares * side, {most}), max(4, ceil_div(sms * 4 * side, rows)))"
    elif config.spills:
        definitions["row_bytes"] = f"shares * side * {config.elements * size + 4}"
        to_fit = f"1 if row_bytes <= {_PART_BYTES} else ceil_div(row_bytes, {_PART_BYTES} // 2)"
        to_fill = f"min(sms * side // rows, shares * side // {_BLOCK_THREADS // 4})"
        least = "1" if config.strategy == "backward" else to_fit
        definitions["parts"] = f"min(largest_cluster, max({least}, {to_fill}))"
    else:
        definitions["parts"] = "1"

    def chunks_for(threads: int) -> Expr:
        return f"ceil_div(shares * side, parts * {threads})"

    chunks = chunks_for(_BLOCK_THREADS) if config.strategy == "split" else "1"
    if config.strategy == "backward":
        # Large blocks keep few long rows in flight, so that more of their second reads hit the cache.
        chunks = f"{chunks_for(_BLOCK_THREADS)} if shares * side <= {4 * _BLOCK_THREADS} else {chunks_for(most)}"
    elif config.spills:
        # A block that has its SM to itself gets all the threads. Others do best with four chunks.
        alone = f"row_bytes > parts * {_PART_BYTES} or rows * parts <= sms * side"
        shared = f"max({chunks_for(_BLOCK_THREADS)}, min(4, {chunks_for(_BLOCK_THREADS // 2)}))"
        chunks = f"{chunks_for(most)} if {alone} else {shared}"
    definitions |= {
        "chunks": chunks,
        "wanted": "ceil_div(shares, parts * chunks)",
        "lanes": "round_up(wanted, 32 // side) if wanted * side > 32 else ceil_pow2(wanted)",
        "block_rows": "side if lanes * side > 32 else 128 // lanes",
    }
    conditions = [
        Condition(f"lanes * block_rows <= {most}", "a row to fit a block's registers"),
    ]
    if config.width > 1:
        conditions.append(Condition(f"out.column == {size}", "contiguous rows of out"))

    blocks, block = "ceil_div(rows, block_rows) * parts", "lanes * block_rows"
    definitions["slots"] = "chunks" if config.fetches else "chunks - 1"
    extra = ("slots", "chunks", "block_board", "board_bytes")
    if config.strategy == "split":
        launches = tuple(Launch(f"softmax_{job}_parts", blocks, block, "board_bytes") for job in ("measure", "write"))
        return definitions, conditions, launches, extra
    conditions.append(Condition("parts <= lanes", "a thread for each block of the cluster"))
    if config.strategy == "backward":
        launch = Launch("softmax_backward_rows", blocks, block, "board_bytes", cluster="parts")
        return definitions, conditions, (launch,), extra
    shared = f"board_bytes + {block} * (slots * {config.elements * size} + (chunks - 1) * 4)"
    if config.fetches:
        conditions.append(Condition(f"parts == 1 and 2 * ({shared}) + 1024 <= shared_bytes", "two rows to fit an SM"))
    return definitions, conditions, (Launch("softmax_held_rows", blocks, block, shared, cluster="parts"),), extra


def _boards(config: RowConfig) -> dict[str, Expr]:
    cluster_board = "parts * block_rows" if config.spills else "0"
    return {
        "block_board": "lanes // warp_lanes * block_rows",
        "board_bytes": f"round_up((block_board + {cluster_board}) * {STATS_BYTES}, 16)",
    }
