"""A patch that runs the model at every other step, and in between repeats its last output."""


def patch(model, every=2):
    calls, last = 0, None

    def cached(image, timesteps):
        nonlocal calls, last
        if calls % every == 0:
            last = model(image, timesteps)
        calls += 1
        return last

    return cached
