// Starts `rewarp dap`, and adds commands for what the protocol has no request for.
const vscode = require("vscode");

// Each is a command of rewarp's prompt, with what it takes.
const PLACES = {
  "rewarp.goToLaunch": ["launch", "A number, KERNEL#N, last or fault"],
  "rewarp.goToBlock": ["cuda block", "X or (X,Y,Z)"],
  "rewarp.goToThread": ["cuda thread", "X or (X,Y,Z)"],
};

async function goTo(command, prompt) {
  const place = await vscode.window.showInputBox({ prompt });
  if (place) {
    await vscode.debug.activeDebugSession?.customRequest("evaluate", { expression: `${command} ${place}`, context: "repl" });
  }
}

async function debugTrace(file) {
  file ??= (await vscode.window.showOpenDialog({ filters: { "rewarp traces": ["rwp"] } }))?.[0];
  if (file) {
    const configuration = { type: "rewarp", request: "launch", name: "rewarp", trace: file.fsPath };
    await vscode.debug.startDebugging(vscode.workspace.getWorkspaceFolder(file), configuration);
  }
}

function createDebugAdapterDescriptor(session) {
  const program = vscode.workspace.getConfiguration("rewarp").get("path");
  return new vscode.DebugAdapterExecutable(program, ["dap"], { cwd: session.workspaceFolder?.uri.fsPath });
}

exports.activate = (context) => {
  context.subscriptions.push(
    vscode.debug.registerDebugAdapterDescriptorFactory("rewarp", { createDebugAdapterDescriptor }),
    vscode.commands.registerCommand("rewarp.debugTrace", debugTrace),
    ...Object.entries(PLACES).map(([name, place]) => vscode.commands.registerCommand(name, () => goTo(...place))),
  );
};
