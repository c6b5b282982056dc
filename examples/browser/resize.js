// The antialiased resize that pestzoo applies. A canvas uses another filter, which changes some
// predictions.

const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));
// The radius of each filter, and its weight at a distance x within that radius.
const FILTERS = {
  bilinear: [1, (x) => 1 - x],
  bicubic: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/**
 * Fit an image to a model's input.
 *
 * @param {ImageData} image Opaque RGBA pixels.
 * @param {object} rule The entry "resize" of the exported JSON file.
 * @returns {Uint8ClampedArray} RGB pixels in the shape (height, width, 3).
 */
export function resizeImage(image, rule) {
  if (!Object.hasOwn(FILTERS, rule.interpolation)) {
    throw new Error(`the interpolation ${rule.interpolation} is not implemented`);
  }
  const [scaledWidth, scaledHeight] = computeScaledSize(image, rule);
  const columns = computeKernels(image.width, scaledWidth, rule.width, rule.interpolation);
  const rows = computeKernels(image.height, scaledHeight, rule.height, rule.interpolation);
  const transposed = resampleRows(image.data, image.width, 4, columns, rule.fill);
  return resampleRows(transposed, image.height, 3, rows, rule.fill);
}

function computeScaledSize({ width, height }, { mode, scale_to: target }) {
  if (mode === "squash") return [target.width, target.height];
  const ratios = [target.width / width, target.height / height];
  if (mode === "center") return [width, height].map((x) => Math.floor(x * Math.max(...ratios) + 1e-6));
  return [width, height].map((x) => Math.max(1, roundHalfToEven(x * Math.min(...ratios))));
}

function roundHalfToEven(x) {
  return Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

/** For each output pixel of a centered crop, return its source weights, or null if it is padding. */
function computeKernels(sourceSize, scaledSize, outputSize, interpolation) {
  const [radius, computeWeight] = FILTERS[interpolation];
  const step = sourceSize / scaledSize;
  const spread = Math.max(1, step);
  const margin = (outputSize - scaledSize) / 2;
  const offset = margin < 0 ? roundHalfToEven(margin) : Math.floor(margin);
  return Array.from({ length: outputSize }, (_, index) => {
    if (index < offset || index >= offset + scaledSize) return null;
    const center = (index - offset + 0.5) * step;
    const start = Math.max(0, Math.round(center - radius * spread));
    const stop = Math.min(sourceSize, Math.round(center + radius * spread));
    const weights = Float64Array.from({ length: stop - start }, (_, tap) =>
      computeWeight(Math.abs(start + tap + 0.5 - center) / spread),
    );
    const total = weights.reduce((sum, weight) => sum + weight);
    return { start, weights: weights.map((weight) => weight / total) };
  });
}

/** Apply `kernels` to each row of `width` pixels, and return the result as transposed RGB. */
function resampleRows(pixels, width, channelCount, kernels, fill) {
  const height = pixels.length / (width * channelCount);
  const output = new Uint8ClampedArray(kernels.length * height * 3);
  for (const [column, kernel] of kernels.entries()) {
    for (let row = 0; row < height; row++) {
      for (let channel = 0; channel < 3; channel++) {
        let value = kernel ? 0 : fill[channel];
        for (let tap = 0; tap < kernel?.weights.length; tap++) {
          const index = (row * width + kernel.start + tap) * channelCount + channel;
          value += kernel.weights[tap] * pixels[index];
        }
        output[(column * height + row) * 3 + channel] = Math.round(value);
      }
    }
  }
  return output;
}
