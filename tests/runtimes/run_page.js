// node run_page.js CHROMIUM URL IMAGE...
// Selects each image on the example page, and prints the results and the requested URLs as JSON.

import { chromium } from "playwright-core";

const [executablePath, url, ...paths] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
const page = await browser.newPage();
const [requests, results] = [[], []];
page.on("request", (request) => requests.push(request.url()));
await page.goto(url);
for (const path of paths) {
  await page.setInputFiles("#file", path);
  const output = page.locator("output[data-state]:not([data-state=busy])");
  results.push([await output.getAttribute("data-state"), await output.textContent()]);
}
await browser.close();
console.log(JSON.stringify({ results, requests }));
