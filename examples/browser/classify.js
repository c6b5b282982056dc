// Classify the selected image with model.onnx and model.json, which `pestzoo export` writes.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { resizeImage } from "./resize.js";

// A large photo is first reduced to this multiple of the input's side, which saves time and stays
// within a phone's limit on the size of a canvas.
const DECODE_MARGIN = 3;

const output = document.querySelector("output");
const preview = document.querySelector("img");
let latestFile;

async function loadModel() {
  const response = await fetch("model.json");
  if (!response.ok) throw new Error(`model.json is missing (HTTP ${response.status})`);
  return { metadata: await response.json(), session: await ort.InferenceSession.create("model.onnx") };
}

/** Decode `file` as upright sRGB on white, reduced while its short side keeps `minSide` pixels. */
async function decodeImage(file, minSide) {
  const bitmap = await createImageBitmap(file);
  const factor = Math.max(1, Math.floor(Math.min(bitmap.width, bitmap.height) / minSide));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side / factor));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return context.getImageData(0, 0, width, height);
}

async function classifyImage(file, { metadata, session }) {
  const { resize, labels } = metadata;
  const minSide = DECODE_MARGIN * Math.max(resize.scale_to.width, resize.scale_to.height);
  const pixels = resizeImage(await decodeImage(file, minSide), resize);
  // A model with a fixed batch size gets black images in the remaining rows.
  const batchSize = metadata.input.batch_size ?? 1;
  const batch = new Uint8Array(batchSize * pixels.length);
  batch.set(pixels);
  const shape = [batchSize, resize.height, resize.width, 3];
  const outputs = await session.run({ pixels: new ort.Tensor("uint8", batch, shape) });
  const probabilities = outputs.probabilities.data.subarray(0, labels.length);
  const confidence = Math.max(...probabilities);
  const label = labels[probabilities.indexOf(confidence)];
  return { label, confidence, unsure: Boolean(outputs.unsure.data[0]) };
}

function showMessage(state, text) {
  output.dataset.state = state;
  output.textContent = text;
}

async function showPrediction(file) {
  latestFile = file;
  showMessage("busy", "Classifying…");
  URL.revokeObjectURL(preview.src);
  Object.assign(preview, { src: URL.createObjectURL(file), hidden: false });
  let message;
  try {
    const { label, confidence, unsure } = await classifyImage(file, await model);
    message = unsure ? ["unsure", "Unsure"] : ["sure", `${label} ${(100 * confidence).toFixed(1)}%`];
  } catch (error) {
    message = ["error", `Cannot classify ${file.name}: ${error.message}`];
  }
  // The result for an earlier file must not appear beside a later one.
  if (file === latestFile) showMessage(...message);
}

showMessage("busy", "Loading the model…");
const model = loadModel();
model.then(
  () => latestFile ?? showMessage("ready", "Ready"),
  (error) => showMessage("error", `Cannot load the model: ${error.message}`),
);
for (const input of document.querySelectorAll("input")) {
  input.addEventListener("change", () => input.files[0] && showPrediction(input.files[0]));
}
