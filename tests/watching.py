"""Looking at a run through the four interfaces."""


def record_results(owner, method):
    """A list that gets what each later call of the method returns."""
    results, usual = [], getattr(owner, method)

    def recorded(*args, **kwargs):
        results.append(usual(*args, **kwargs))
        return results[-1]

    setattr(owner, method, recorded)
    return results


def record_batches(trainer):
    return record_results(trainer.parts.source, "next_batch")


def record_gradients(trainer):
    """Each update's gradient before clipping, by parameter name. It needs ZeRO stage 0."""
    gradients = []
    for learner in trainer.parts.models.learners.values():

        def step(update, learner=learner, usual=learner.step):
            gradients.append({name: parameter.grad.clone() for name, parameter in learner.trained_parameters()})
            return usual(update)

        learner.step = step
    return gradients
