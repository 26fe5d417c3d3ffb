# Steps one thread by lines. At each stop it logs the frames, and every scalar in their variables.
# WALK is JSON: where to "start", how many "steps", more "expressions", and the "log" to write.
set pagination off
set confirm off
set disable-randomization off
set breakpoint pending on
python
import json, os

walk = json.loads(os.environ["WALK"])
MAX_ELEMENTS, MAX_FRAMES_WITH_VALUES = 4, 3

def flatten(path, value, into):
    try:
        kind = value.type.strip_typedefs()
        if value.is_optimized_out and kind.code not in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_ARRAY):
            into[path] = "<optimized out>"
        elif kind.code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
            flatten(path, value.referenced_value(), into)
        elif kind.code == gdb.TYPE_CODE_ARRAY:
            for index in range(min(kind.range()[1] + 1, MAX_ELEMENTS)):
                flatten(f"{path}[{index}]", value[index], into)
        elif kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
            for field in kind.fields():
                if hasattr(field, "bitpos"):
                    is_base = field.is_base_class or not field.name or field.name.startswith("__b_")
                    flatten(path if is_base else f"{path}.{field.name}", value[field], into)
        elif kind.code == gdb.TYPE_CODE_PTR:
            into[path] = hex(int(value))
        else:
            into[path] = str(value)
    except gdb.error as error:
        into[path] = f"<{error}>"

def describe(frame, with_values):
    place, values = frame.find_sal(), {}
    try:
        block = frame.block() if with_values else None
    except RuntimeError:
        block = None
    seen = set()
    while block:
        for symbol in block:
            if (symbol.is_variable or symbol.is_argument) and symbol.name not in seen:
                seen.add(symbol.name)
                try:
                    flatten(symbol.name, symbol.value(frame), values)
                except gdb.error as error:
                    values[symbol.name] = f"<{error}>"
        block = None if block.function else block.superblock
    file = os.path.basename(place.symtab.filename) if place.symtab else None
    return {"function": frame.name(), "file": file, "line": place.line, "values": values}

def stop():
    frames, frame = [], gdb.newest_frame()
    while frame:
        frames.append(describe(frame, len(frames) < MAX_FRAMES_WITH_VALUES))
        frame = frame.older()
    for expression in walk["expressions"]:
        try:
            flatten(expression, gdb.parse_and_eval(expression), frames[0]["values"])
        except gdb.error:
            pass
    return {"frames": frames}

gdb.execute("break " + walk["start"])
gdb.execute("run")
gdb.execute("delete")
gdb.execute("cuda block (0,0,0) thread (0,0,0)")
kernel = gdb.execute("cuda kernel block thread", to_string=True)
with open(walk["log"], "w") as log:
    try:
        print(json.dumps(stop()), file=log, flush=True)
        for _ in range(walk["steps"]):
            gdb.execute("step")
            if gdb.execute("cuda kernel block thread", to_string=True) != kernel:
                break
            print(json.dumps(stop()), file=log, flush=True)
    except gdb.error as error:
        print(error)
if gdb.selected_inferior().pid:
    gdb.execute("continue")
end
