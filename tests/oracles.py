"""Reference implementations of the papers' equations, written with loops over nodes and positions.

They read a layer's weights, and share no code with the layer.
"""

import torch


def randomize_weights(module):
    """Convert `module` to float64, randomize its weights and running statistics, and return it."""
    module.double()
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif name.rpartition(".")[2] == "p":
                tensor.uniform_(1.5, 5)
            elif tensor.is_floating_point():
                tensor.normal_(0.2 if tensor.ndim == 1 else 0, 0.5)
    return module


def assert_same_outputs_and_gradients(actual, expected, leaves):
    """Assert equal outputs, and equal non-zero gradients for every tensor in `leaves`."""
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
    output_gradient = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad((actual * output_gradient).sum(), leaves)
    expected_gradients = torch.autograd.grad((expected * output_gradient).sum(), leaves)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-7, atol=1e-9)
    assert all(gradient.any() for gradient in expected_gradients)


def apply_batch_norm(values, bn, features=slice(None)):
    """Normalize `values` (..., F) with the slice `features` of the batch norm layer `bn`."""
    if bn.training:
        rows = values.reshape(-1, values.shape[-1])
        mean = rows.mean(0)
        variance = ((rows - mean) ** 2).mean(0)
    else:
        mean, variance = bn.running_mean[features], bn.running_var[features]
    return (values - mean) / (variance + bn.eps).sqrt() * bn.weight[features] + bn.bias[features]


def map_nodes(nodes, function):
    """Apply `function` to each node of `nodes` (B, n, F), and stack the results as (B, n, F')."""
    return torch.stack([torch.stack([function(node) for node in image]) for image in nodes])


def embed_nodes(nodes, weight, bn, rows=slice(None)):
    """Apply the slice `rows` of the matrix `weight`, batch norm and ReLU to each node."""
    return apply_batch_norm(map_nodes(nodes, lambda node: weight[rows] @ node), bn, rows).relu()


def compute_gates(nodes, gate, neutral):
    """Compute RGA's gates (B, n) from every entry of the relation matrix (equations 1 to 3)."""
    batch_size, n, _ = nodes.shape
    d = gate.embed.linear.out_features // 3
    theta, phi, g = (
        embed_nodes(nodes, gate.embed.linear.weight, gate.embed.norm.bn, slice(k * d, (k + 1) * d))
        for k in range(3)
    )
    relations = []
    for image_theta, image_phi in zip(theta, phi, strict=True):
        phi_rows = image_phi.unbind()
        r = [[theta_i @ phi_j for phi_j in phi_rows] for theta_i in image_theta]
        relations.append([torch.stack(r[i] + [r[j][i] for j in range(n)]) for i in range(n)])
    rho = embed_nodes(relations, gate.relate.weight, gate.relate_norm.bn)
    features = [
        [torch.cat([g[b, i].mean()[None], rho[b, i]]) for i in range(n)] for b in range(batch_size)
    ]
    hidden = embed_nodes(features, gate.hidden.linear.weight, gate.hidden.norm.bn)
    score = map_nodes(hidden, lambda node: gate.score.weight @ node)
    score = apply_batch_norm(score, gate.score_norm.bn)
    return (2 if neutral else 1) / (1 + (-score[..., 0]).exp())


def apply_rga_spatial(x, layer, neutral):
    """Multiply each position of `x` (B, C, H, W) by its gate (equation 4)."""
    positions = [(row, column) for row in range(x.shape[2]) for column in range(x.shape[3])]
    nodes = torch.stack([x[:, :, row, column] for row, column in positions], 1)
    gates = compute_gates(nodes, layer.gate, neutral)
    y = torch.zeros_like(x)
    for i, (row, column) in enumerate(positions):
        y[:, :, row, column] = gates[:, i, None] * x[:, :, row, column]
    return y


def apply_rga_channel(x, layer, neutral):
    """Multiply each channel of `x` (B, C, H, W) by its gate (equation 6)."""
    channels = x.unbind(1)
    nodes = torch.stack([channel.reshape(len(x), -1) for channel in channels], 1)
    gates = compute_gates(nodes, layer.gate, neutral)
    return torch.stack([gates[:, i, None, None] * channel for i, channel in enumerate(channels)], 1)


def apply_rga(x, layer, neutral):
    """Apply spatial and then channel attention to `x` (B, C, H, W)."""
    return apply_rga_channel(apply_rga_spatial(x, layer.spatial, neutral), layer.channel, neutral)


def map_windows(x, size, stride, fill_value, function):
    """Apply `function` to each padded window (B, C, size, size), and return (B, H', W', C')."""
    padded = torch.nn.functional.pad(x, [size // 2] * 4, value=fill_value)
    rows, columns = range(0, x.shape[2], stride), range(0, x.shape[3], stride)
    output_rows = [
        torch.stack([function(padded[:, :, r : r + size, c : c + size]) for c in columns], 1)
        for r in rows
    ]
    return torch.stack(output_rows, 1)


def apply_conv_bn_relu(x, block, kernel_size, stride=1):
    """Apply a block of convolution, batch norm and ReLU to `x` (B, C, H, W)."""
    conv, bn, _ = block
    convolved = map_windows(
        x, kernel_size, stride, 0, lambda window: (window[:, None] * conv.weight).sum((2, 3, 4))
    )
    return apply_batch_norm(convolved, bn).relu().permute(0, 3, 1, 2)


def apply_msff(maps, layer, neutral, projects_coarse):
    """Fuse three maps (equation 7). `projects_coarse` says that the last has a 1×1 convolution."""
    fine, middle, coarse = maps
    pooled = map_windows(fine, 3, 2, -torch.inf, lambda window: window.amax((2, 3)))
    levels = [
        apply_conv_bn_relu(pooled.permute(0, 3, 1, 2), layer.from_fine, 3, stride=2),
        apply_conv_bn_relu(middle, layer.from_middle, 3, stride=2),
        apply_conv_bn_relu(coarse, layer.from_coarse, 1) if projects_coarse else coarse,
    ]
    compressed = torch.cat(
        [apply_conv_bn_relu(levels[k], layer.compress[k], 1) for k in range(3)], 1
    )
    assert compressed.shape[1] == 24
    fused = torch.zeros_like(levels[2])
    for row in range(coarse.shape[2]):
        for column in range(coarse.shape[3]):
            scores = compressed[:, :, row, column] @ layer.weigh.weight[:, :, 0, 0].T
            exp_scores = (scores + layer.weigh.bias).exp()
            weights = exp_scores / exp_scores.sum(1, keepdim=True)
            fused[:, :, row, column] = sum(
                weights[:, k, None] * levels[k][:, :, row, column] for k in range(3)
            )
    output = apply_conv_bn_relu(fused, layer.out, 3)
    return coarse + layer.scale[:, None, None] * output if neutral else output


def apply_gem(x, p, blend=None):
    """Pool `x` (B, C, H, W) to (B, C) with the exponents `p` (equation 8)."""
    pooled = x.new_zeros(x.shape[:2])
    for b in range(x.shape[0]):
        for k in range(x.shape[1]):
            values, power = list(x[b, k].flatten()), p[k % len(p)]
            result = (sum(v.clamp(min=1e-6) ** power for v in values) / len(values)) ** (1 / power)
            if blend is not None:
                average = sum(values) / len(values)
                result = average + blend[k % len(p)] * (result - average)
            pooled[b, k] = result
    return pooled


def compute_focal_losses(logits, rows, *, balance, counts, gamma, weight, smoothing, beta, tau):
    """Compute one loss per sample. `rows` has its target probabilities, or None if ignored."""
    classes = range(logits.shape[1])
    counts = counts or [sum(row[c] for row in rows if row) for c in classes]
    alpha = [1.0 for _ in classes]
    if balance == "paper":
        alpha = [1 - count / sum(counts) / 10 for count in counts]
    if balance == "effective":
        alpha = [(1 - beta) / (1 - beta**count) for count in counts]
        alpha = [a * len(classes) / sum(alpha) for a in alpha]
    prior = [(count / sum(counts)) ** tau if balance == "logit" else 1 for count in counts]

    losses = []
    for z, row in zip(logits, rows, strict=True):
        loss = logits.new_zeros(())
        for c in classes if row else ():
            p = prior[c] * z[c].exp() / sum(prior[k] * z[k].exp() for k in classes)
            q = (1 - smoothing) * row[c] + smoothing / len(classes)
            loss = loss - q * weight[c] * alpha[c] * (1 - p) ** gamma * p.log()
        losses.append(loss)
    return torch.stack(losses)


def apply_fabm(x, layer, *, stripes, alpha, beta, score):
    """Return the part feature and the suppressed map of `x` (B, C, H, W)."""
    height, width = x.shape[2:]
    reduce = torch.amax if score == "max" else torch.mean

    def split_into_stripes(length):
        count = min(stripes, length)
        return [[i for i in range(length) if k <= i * count / length < k + 1] for k in range(count)]

    def score_stripes(relevance, groups):
        """Return the weight b of each row's stripe, and the rows of the top stripe."""
        scores = torch.stack([reduce(relevance[group]) for group in groups])
        b = scores.exp() / scores.exp().sum()
        top_index = scores.tolist().index(max(scores.tolist()))
        return {i: b[k] for k, group in enumerate(groups) for i in group}, groups[top_index]

    strength = beta if layer.suppression is None else beta * layer.suppression
    boosted, suppressed = torch.zeros_like(x), torch.zeros_like(x)
    for n, image in enumerate(x):
        relevance = (layer.grader.weight[0] * image).sum(0).relu()
        b_row, top_rows = score_stripes(relevance, split_into_stripes(height))
        b_column, top_columns = score_stripes(relevance.T, split_into_stripes(width))
        for r in range(height):
            for c in range(width):
                boosted[n, :, r, c] = image[:, r, c] * (1 + alpha * (b_row[r] + b_column[c]) / 2)
                is_suppressed = r in top_rows or c in top_columns
                suppressed[n, :, r, c] = image[:, r, c] * (1 - strength if is_suppressed else 1)
    return apply_conv_bn_relu(boosted, layer.part, 1), suppressed


def apply_srl_to_image(image, layer, top_k=None):
    """Return the embedding and the assignment G of one map (C, H, W), using the full adjacency."""
    positions = [image[:, r, c] for r in range(image.shape[1]) for c in range(image.shape[2])]
    odds = [(layer.sampler.weight[0] @ f + layer.sampler.bias[0]).exp() for f in positions]
    top_indices = sorted(range(len(positions)), key=lambda i: -odds[i].item())[:top_k]
    sampled = [positions[i] * odds[i] / (1 + odds[i]) for i in top_indices]

    moments = sum(torch.outer(layer.phi.weight @ f, f) for f in sampled) / len(sampled)
    signed_sqrt = moments / (moments.abs() + 1e-6).sqrt()
    bank = torch.stack([node / (node @ node).sqrt() for node in signed_sqrt])

    tau = [(layer.tau.weight @ node).relu() for node in bank]
    adjacency = torch.stack([torch.stack([a @ b for b in tau]) for a in tau]) + torch.eye(len(tau))
    d_inv_sqrt = torch.diag(adjacency.sum(1) ** -0.5)
    nodes = bank + (d_inv_sqrt @ adjacency @ d_inv_sqrt @ bank @ layer.update.weight.T).relu()
    normalized = [(node - node.mean()) / (node.var(correction=0) + 1e-5).sqrt() for node in nodes]
    h = torch.stack(normalized) * layer.norm.weight + layer.norm.bias

    g = (h @ layer.grouping.weight.T).exp()
    g = g / g.sum(1, keepdim=True)
    z = g.T @ h / g.sum(0)[:, None]
    return h.mean(0) + z.amax(0), g


def apply_srl(x, layer, top_k=None):
    """Return the embeddings (B, C) of `x` (B, C, H, W)."""
    return torch.stack([apply_srl_to_image(image, layer, top_k)[0] for image in x])
