"""Makes a failing case smaller for as long as it still fails."""

from dataclasses import replace

from fuzz.cases import names_in


def shrink(case, fails):
    while (smaller := next(filter(fails, _candidates(case)), None)) is not None:
        case = smaller
    return case


def _candidates(case):
    found = (*_fewer_lines(case), *_fewer_calls(case), *_plainer(case), *_smaller_sizes(case))
    return (each for each in map(_pruned, found) if each != case and each.inputs and each.outputs)


def _fewer_lines(case):
    for output in case.outputs:
        yield replace(case, outputs=tuple(name for name in case.outputs if name != output))
    for line in reversed(case.lines):
        name, *operands = names_in(line)
        for operand in dict.fromkeys(operands):
            lines = tuple(each.replace(name, operand) for each in case.lines if each != line)
            outputs = tuple(operand if each == name else each for each in case.outputs)
            yield replace(case, lines=lines, outputs=tuple(dict.fromkeys(outputs)))


def _fewer_calls(case):
    for call in case.calls if len(case.calls) > 1 else ():

        def others(values, call=call):
            return values[:call] + values[call + 1 :]

        yield _each_input(
            case, lambda x: replace(x, shapes=others(x.shapes), below=others(x.below))
        )


def _plainer(case):
    for field in ("gradients", "dynamic", "ahead_of_time"):
        yield replace(case, **{field: False})
    yield replace(case, target=case.target.partition(",")[0])
    for plain in ({"order": ()}, {"gaps": ()}, {"weight": False}):
        yield _each_input(case, lambda x, plain=plain: replace(x, **plain))
    yield _each_input(case, lambda x: replace(x, dtype="f32") if "f" in x.dtype else x)


def _smaller_sizes(case):
    sizes = {size for x in case.inputs for shape in x.shapes for size in shape if size > 2}
    for old in sorted(sizes, reverse=True):
        for new in dict.fromkeys([2, old // 2 + 1]):

            def changed(values, old=old, new=new):
                return tuple(new if size == old else size for size in values)

            yield _each_input(
                case,
                lambda x: replace(x, shapes=tuple(map(changed, x.shapes)), below=changed(x.below)),
            )


def _each_input(case, change):
    return replace(case, inputs=tuple(map(change, case.inputs)))


def _pruned(case):
    used = {*case.outputs, *names_in(" ".join(case.lines))}
    return replace(case, inputs=tuple(x for x in case.inputs if x.name in used))
