# Runs to the first GEMM kernel, and prints the registers of its first thread before each of 201 steps.
set pagination off
set disable-randomization off
set cuda break_on_launch application
run
python
while "gemm" not in gdb.execute("x/1i $pc", to_string=True):
    gdb.execute("continue")
gdb.execute("set cuda break_on_launch none")
gdb.execute("cuda block (0,0,0) thread (0,0,0)")
for step in range(201):
    print(gdb.execute("info registers", to_string=True))
    gdb.execute("stepi", to_string=True)
end
continue
