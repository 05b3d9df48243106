"""How the threads in one kernel share its tasks. None of this holds the GIL.

A kernel loops `for task in claim(queue)`. When the calling thread gets there it posts the kernel's address
and arguments, and the workers, which spin between jobs, call it too with queues of their own, as far
as there are tasks for them. Each thread has a run of consecutive tasks, so that it meets the same images in
layer after layer, and then helps with the others' runs. The caller's loop ends when all have finished.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from minicaffe.backends.cpu.runtime.compiler import cgutils, compact, intrinsic, kernel, types, with_numba
from minicaffe.backends.cpu.runtime.deferred import extending, imputils
from minicaffe.backends.cpu.runtime.emitter import INT32, INT64, ON_X86, Emitter, emitted
from minicaffe.backends.cpu.runtime.machine_code import YIELD
from minicaffe.backends.cpu.runtime.simd import at

# A pool is a table with a row of LINE integers for the job, and then one for each thread: its queue.
LINE = 16
JOB, JOBS, FUNCTION, ARGUMENTS, TASKS = range(5)  # JOB is 0 while none is open
WANTED = 5  # threads, from rank 0 up: no more than there are tasks
NOTE = 6  # if not 0, where to write down the next call
AWAKE = 7  # if not 0, workers must not go to sleep
BUSY, SIZE = 8, 9
NEXT, END, RANK, SCRATCH, FLOAT_MODE = 0, 1, 8, 9, 10
HEADER = 3  # of a call that is written down: its length, its function and its tasks. The arguments follow
SPINS = 30_000  # about a millisecond
FLUSH_DENORMALS = 0x8040  # which Intel's processors compute a hundred times more slowly

_ENTRY = ir.FunctionType(ir.VoidType(), [INT64, INT64])


@intrinsic
def _fields(_: Any, address: Any) -> Any:
    return emitted(
        types.CPointer(types.int64),
        (address,),
        lambda e: e.builder.inttoptr(e.integer(0), INT64.as_pointer()),
    )


@intrinsic
def _add(_: Any, row: Any, field: Any, amount: Any) -> Any:
    """Add atomically, giving the old value."""
    return emitted(
        types.int64,
        (row, field, amount),
        lambda e: e.builder.atomic_rmw("add", e.pointer(0, e.integer(1)), e.integer(2), "seq_cst"),
    )


@intrinsic
def _poll(_: Any, row: Any, field: Any, spins: Any) -> Any:
    """Read a field that another thread will change. After many tries, let that thread have the core."""

    def emit(e: Emitter) -> Any:
        if ON_X86:
            e.call("llvm.x86.sse2.pause", ir.VoidType())
        is_due = e.builder.icmp_signed("==", e.builder.srem(e.integer(2), INT64(2048)), INT64(2047))
        with e.builder.if_then(is_due):
            e.call(YIELD, INT32)
        return e.builder.load_atomic(e.pointer(0, e.integer(1)), "seq_cst", 8)

    return emitted(types.int64, (row, field, spins), emit)


@intrinsic
def _swap_float_mode(_: Any, keep: Any, mode: Any) -> Any:
    """Set the floating-point control bits to (old & keep | mode), and give the old."""

    def emit(e: Emitter) -> Any:
        if not ON_X86:
            return INT64(0)
        b, slot = e.builder, cgutils.alloca_once(e.builder, INT32)
        e.call("llvm.x86.sse.stmxcsr", ir.VoidType(), b.bitcast(slot, cgutils.voidptr_t))
        old = b.zext(b.load(slot), INT64)
        b.store(b.trunc(b.or_(b.and_(old, e.integer(0)), e.integer(1)), INT32), slot)
        e.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), b.bitcast(slot, cgutils.voidptr_t))
        return old

    return emitted(types.int64, (keep, mode), emit)


@intrinsic
def _enter(_: Any, function: Any, arguments: Any, queue: Any) -> Any:
    def emit(e: Emitter) -> None:
        e.builder.call(e.builder.inttoptr(e.values[0], _ENTRY.as_pointer()), e.values[1:])

    return emitted(types.void, (function, arguments, queue), emit)


@compact
def _begin(queue: int, function: int, arguments: int, words: int) -> None:
    own = _fields(queue)
    own[FLOAT_MODE] = _swap_float_mode(-1, FLUSH_DENORMALS)
    if own[RANK] == 0:
        job = at(own, -LINE)
        job[WANTED] = wanted = job[SIZE] if job[SIZE] < job[TASKS] else job[TASKS]
        rank = end = 0
        while end < job[TASKS]:
            own[rank * LINE + NEXT] = end
            own[rank * LINE + END] = end = ((rank + 1) * job[TASKS] + wanted - 1) // wanted
            rank += 1
        if job[NOTE]:
            call, given = _fields(job[NOTE]), _fields(arguments)
            call[0], call[1], call[2] = HEADER + words, function, job[TASKS]
            for i in range(words):
                call[HEADER + i] = given[i]
        job[FUNCTION], job[ARGUMENTS], job[JOBS] = function, arguments, job[JOBS] + 1
        _add(job, JOB, job[JOBS])


def _next(queue: int) -> int:
    own = _fields(queue)
    job = at(own, -LINE * (own[RANK] + 1))
    for step in range(job[WANTED]):
        rank = own[RANK] + step
        run = at(job, LINE * (1 + (rank if rank < job[WANTED] else rank - job[WANTED])))
        if run[NEXT] < run[END]:  # only looking leaves a finished run in every core's cache
            task: int = _add(run, NEXT, 1)
            if task < run[END]:
                return task
    if own[RANK] == 0:
        _add(job, JOB, -job[JOBS])
        spins = 0
        while _poll(job, BUSY, spins):
            spins += 1
    _swap_float_mode(0, own[FLOAT_MODE])
    return -1


@kernel
def serve(queue: int) -> None:
    """Join jobs until none has come for a while."""
    job = at(_fields(queue), -LINE * (_fields(queue)[RANK] + 1))
    spins = latest = 0
    while spins < SPINS or job[AWAKE]:
        number = _poll(job, JOB, spins)
        spins += 1
        if number and number != latest:
            if _fields(queue)[RANK] < job[WANTED]:
                _add(job, BUSY, 1)
                if _add(job, JOB, 0) == number:  # still open, and now it cannot end without this thread
                    _enter(job[FUNCTION], job[ARGUMENTS], queue)
                _add(job, BUSY, -1)
            spins, latest = 0, number


@kernel
def repeat(start: int, end: int, shared: int, alone: int) -> None:
    """Make again the calls that are written between two addresses, given the queues of two pools."""
    while start < end:
        call = _fields(start)
        queue = shared if call[2] > 1 else alone
        _fields(queue)[TASKS - LINE] = call[2]
        _enter(call[1], start + 8 * HEADER, queue)
        start += 8 * call[0]


def _entry_point(e: Emitter) -> tuple[Any, Any, Any]:
    """A function that calls the kernel being compiled with another queue; its arguments; their length."""
    function = e.builder.function
    given = e.context.call_conv.get_arguments(function)
    packed = cgutils.alloca_once_value(e.builder, cgutils.make_anonymous_struct(e.builder, given[1:]))
    entry = ir.Function(function.module, _ENTRY, f"{function.name}.entry")
    entry.linkage = "internal"
    b = ir.IRBuilder(entry.append_basic_block())
    results = [b.alloca(argument.type.pointee) for argument in function.args[: -len(given)]]
    rest = cgutils.unpack_tuple(b, b.load(b.inttoptr(entry.args[0], packed.type)))
    b.call(function, [*results, entry.args[1], *rest])
    b.ret_void()
    words = -(-e.context.get_abi_sizeof(packed.type.pointee) // 8)
    return e.builder.ptrtoint(entry, INT64), e.builder.ptrtoint(packed, INT64), INT64(words)


@with_numba
def _claims_type() -> Any:
    """Numba's type for what `claim` gives: an iterator, whose value is the queue."""

    class Claims(types.SimpleIteratorType):
        def __init__(self) -> None:
            super().__init__("Claims", types.int64)

    @extending.register_model(Claims)
    class Model(extending.models.PrimitiveModel):
        def __init__(self, manager: Any, claims: Claims) -> None:
            super().__init__(manager, claims, INT64)

    @extending.lower_builtin("iternext", Claims)
    @imputils.iternext_impl(imputils.RefType.UNTRACKED)
    def next_claim(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
        task = context.compile_internal(builder, _next, types.int64(types.int64), values)
        result.set_valid(builder.icmp_signed(">=", task, INT64(0)))
        result.yield_(task)

    return Claims()


@intrinsic
def claim(_: Any, queue: Any) -> Any:
    """The tasks that this thread gets. A kernel, whose first argument is `queue`, must use them all, once."""

    def emit(e: Emitter) -> Any:
        signature = types.void(*[types.int64] * 4)
        e.context.get_function(_begin, signature)(e.builder, [e.values[0], *_entry_point(e)])
        return e.values[0]

    return emitted(_claims_type(), (queue,), emit)


@intrinsic
def workspace(_: Any, queue: Any, like: Any) -> Any:
    """This thread's own memory, with the type of `like`."""
    kind = types.CPointer(like.dtype)

    def emit(e: Emitter) -> Any:
        field = e.builder.gep(e.builder.inttoptr(e.values[0], INT64.as_pointer()), [INT64(SCRATCH)])
        return e.builder.inttoptr(e.builder.load(field), e.context.get_value_type(kind))

    return emitted(kind, (queue, like), emit)
