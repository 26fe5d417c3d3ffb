"""Trains a small transformer in Flax, whose steps are short.

Arguments: one of
  timed SECONDS   prints as long_runs.cu does
  overflow STEP   a gain grows with the step, until its exponential overflows at that one
"""

import math
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

MODE, AMOUNT = sys.argv[1], float(sys.argv[2])
WORDS, WIDTH, LAYERS, HEADS, BATCH, LENGTH = 4096, 256, 2, 4, 16, 128
WARM_UP = 20
LARGEST_EXPONENT = math.log(np.finfo(np.float32).max)


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens, log_gain):
        hidden = nn.Embed(WORDS, WIDTH)(tokens)
        for _ in range(LAYERS):
            hidden += nn.SelfAttention(HEADS)(nn.LayerNorm()(hidden), mask=nn.make_causal_mask(tokens))
            hidden += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(hidden))))
        gain = jnp.exp(log_gain)  # CAUSE
        return nn.Dense(WORDS)(nn.LayerNorm()(hidden) * (gain / (1 + gain)))


def main():
    model, optimizer, dice = Model(), optax.adam(1e-3), np.random.default_rng(0)

    def loss_of(weights, tokens, log_gain):
        scores = model.apply(weights, tokens[:, :-1], log_gain)
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    @jax.jit
    def train(weights, state, tokens, log_gain):
        loss, gradient = jax.value_and_grad(loss_of)(weights, tokens, log_gain)
        change, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, change), state, loss

    weights = jax.jit(model.init)(jax.random.key(0), np.zeros((BATCH, LENGTH), np.int32), 0.0)
    state, began = jax.jit(optimizer.init)(weights), math.inf
    for step in range(10**7):
        tokens = dice.integers(WORDS, size=(BATCH, LENGTH + 1), dtype=np.int32)
        log_gain = LARGEST_EXPONENT * (step + 0.5) / AMOUNT if MODE == "overflow" else 0
        weights, state, loss = train(weights, state, tokens, np.float32(log_gain))
        if step % 10 == 0:
            if math.isnan(loss):
                sys.exit(f"loss is NaN at step {step}")
            began = time.time() if step == WARM_UP else began
            if MODE == "timed" and time.time() - began > AMOUNT:
                break
    print(f"steps {step - WARM_UP}\nseconds {time.time() - began:.6f}\nended {time.time():.6f}")


if __name__ == "__main__":
    main()
