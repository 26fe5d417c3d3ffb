// What a user does in VS Code. The script beside this one runs it.
const { chromium } = require("playwright-core");

async function debug(page, address) {
  const shows = (part, text) => page.locator(part).filter({ hasText: text }).first().waitFor();
  const choose = async (text) => {
    await page.locator(".quick-input-box input").fill(text);
    await page.keyboard.press("Enter");
  };
  const command = async (title) => {
    await page.keyboard.press("F1");
    await page.locator(".quick-input-box input").fill(`>${title}`);
    await page.locator(".quick-input-list .monaco-list-row").filter({ hasText: title }).first().click();
  };
  const stopsAt = async (line, name, value) => {
    await shows(".statusbar", `Ln ${line},`);
    await shows(".debug-variables .expression", new RegExp(`^${name} =\\s*${value}`));
    console.log(`stopped at line ${line}, with ${name} = ${value}`);
  };
  const press = (button) => page.click(`.debug-toolbar [aria-label^="${button}"]`);

  await page.goto(address);
  await page.fill("input[type=password]", process.env.PASSWORD);
  await page.keyboard.press("Enter");
  for (const name of ["src", "illegal_access_late.cu"]) {
    await page.click(`.explorer-folders-view [aria-label="${name}"]`);
  }
  // The extensions have loaded once the file has its language.
  await shows(".statusbar", "CUDA C++");
  await page.click(".view-lines");
  await page.keyboard.press("Control+G");
  await choose(":32");
  await page.keyboard.press("F9");
  await page.locator(".codicon-debug-breakpoint").first().waitFor();
  await page.keyboard.press("F5");
  await stopsAt(34, "cell", "4294967295");
  await press("Step Back");
  await shows(".debug-call-stack .thread", /181.*step/i);
  await press("Step Back");
  await stopsAt(33, "x", "-0.0078125");
  await press("Reverse");
  await stopsAt(32, "x", "<not yet set>");
  await shows(".debug-call-stack .thread", /breakpoint/i);
  await command("rewarp: Go to Thread");
  await shows(".quick-input-message", "X or");
  await choose("180");
  await stopsAt(32, "i", "2740");
  await page.click(".view-lines");
  await command("Open Disassembly View");
  await shows(".disassembly-view", "LD");
}

(async () => {
  const [executablePath, address] = process.argv.slice(2);
  const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
  const page = await browser.newPage({ viewport: { width: 1400, height: 900 } });
  page.setDefaultTimeout(90000);
  await page.route((url) => url.hostname !== "127.0.0.1", (route) => route.abort());
  try {
    await debug(page, address);
  } finally {
    if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
    await browser.close();
  }
})();
