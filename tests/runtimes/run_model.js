// node run_model.js PACKAGE MODEL.onnx PIXELS.bin BATCH HEIGHT WIDTH
// Prints the model's outputs for a file of uint8 pixels, as JSON.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [packageName, modelPath, pixelsPath, ...sizes] = process.argv.slice(2);
const ort = createRequire(import.meta.url)(packageName);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(new Uint8Array(readFileSync(modelPath)));
const pixels = new Uint8Array(readFileSync(pixelsPath));
const outputs = await session.run({ pixels: new ort.Tensor("uint8", pixels, [...sizes.map(Number), 3]) });
console.log(JSON.stringify([[...outputs.probabilities.data], [...outputs.unsure.data]]));
