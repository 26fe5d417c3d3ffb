-- What a user does in nvim-dap, from the root of the checkout. The script beside this one runs it.
dofile("editors/nvim-dap.lua")
local dap = require("dap")
local logged = 'tee "$WIRE/requests" | rewarp dap | tee "$WIRE/answers"'
dap.adapters.rewarp = { type = "executable", command = "sh", args = { "-c", logged } }

local complaints = {}
vim.notify = function(text) table.insert(complaints, text) end

-- Does something, waits for the next stop and its variables, and gives those by name.
local function stop_at(line, action)
  local before = (dap.session() or {}).current_frame
  action()
  local frame
  local has_stopped = vim.wait(30000, function()
    frame = (dap.session() or {}).current_frame
    return frame ~= before and frame.scopes ~= nil and frame.scopes[1].variables ~= nil
  end)
  assert(has_stopped, "it does not stop: " .. vim.inspect(complaints))
  assert(vim.fn.expand("%:t") == "illegal_access_late.cu" and vim.fn.line(".") == line, vim.inspect(frame))
  local locals = {}
  for _, variable in ipairs(frame.scopes[1].variables) do
    locals[variable.name] = variable.value
  end
  print(("stopped at line %d, with %s\n"):format(line, vim.inspect(locals, { newline = " ", indent = "" })))
  return locals
end

vim.cmd("edit +32 tests/programs/illegal_access_late.cu")
dap.set_breakpoint("threadIdx.x == 181 && blockIdx.x == 10")
local configuration = dap.configurations.cuda[1]
configuration.trace = "tests/fixtures/illegal_access_late-debug.rwp"

assert(stop_at(34, function() dap.run(configuration) end).cell == "4294967295")
stop_at(34, dap.step_back)
local locals = stop_at(33, dap.step_back)
assert(locals.x == "-0.0078125" and locals.cell == "<not yet set>")
assert(stop_at(32, dap.reverse_continue).x == "<not yet set>")
assert(stop_at(32, function() dap.session():evaluate("cuda thread 180", function() end) end).i == "2740")

dap.disconnect()
assert(vim.wait(30000, function() return dap.session() == nil end), "the session does not end")
assert(#complaints == 0, vim.inspect(complaints))
