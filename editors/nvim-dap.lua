local dap = require("dap")
dap.adapters.rewarp = { type = "executable", command = "rewarp", args = { "dap" } }
dap.configurations.cuda = {
  {
    type = "rewarp",
    request = "launch",
    name = "Debug a trace",
    trace = function() return vim.fn.input("Trace: ", "", "file") end,
  },
}
