"""Fitting the acceptance classifier to hypotheses and trials whose correctness is known."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gamma_hloc.geometry.matches import Matches
from gamma_hloc.matching.acceptance import ModelName
from gamma_hloc.matching.features import ImageFeatures
from gamma_hloc.matching.matcher import Matcher
from gamma_hloc.matching.search.controller import SearchController
from gamma_hloc.matching.search.options import DEFAULT_SEARCH_OPTIONS
from gamma_hloc.matching.search.proposals import TransformPair, WarpHypothesis, propose_hypotheses
from gamma_hloc.matching.trials import MatchingTrial, run_trial
from gamma_hloc.matching.warping import GeometryPair

_NEWTON_STEPS = 30
_MIN_COMPARED_MATCHES = 5
_RADIUS = 0.02  # of the long side: the transfer radius of a match, and the error up to which it is correct


class Example(NamedTuple):
    model: ModelName
    statistics: Mapping[str, float]
    is_correct: bool


def classify_matches(matches: Matches, reference: np.ndarray | None, long_side: float) -> bool | None:
    """Return whether `matches` agree with the (M, 4) `reference` matches, or None if that is undecided.

    A `reference` of None means that the images are unrelated.
    """
    if reference is None:
        return False
    index, predicted = matches.transfer_points(reference[:, :2], _RADIUS * long_side)
    if len(index) < _MIN_COMPARED_MATCHES:
        return None
    fraction = np.mean(np.linalg.norm(predicted.xy1 - reference[index, 2:], axis=1) < _RADIUS * long_side)
    return None if 0.25 < fraction < 0.6 else bool(fraction >= 0.6)


def collect_examples(
    matcher: Matcher, features0: ImageFeatures, features1: ImageFeatures, reference: np.ndarray | None
) -> Iterator[Example]:
    """Search the pair with and without semantic features, and label every hypothesis and trial."""
    records: list[tuple[ModelName, WarpHypothesis | MatchingTrial]] = []
    options, run = DEFAULT_SEARCH_OPTIONS, partial(run_trial, features0, features1, matcher.config)

    def propose(transforms: TransformPair, use_semantic: bool) -> list[WarpHypothesis]:
        hypotheses = propose_hypotheses((features0, features1), options, transforms, use_semantic)
        records.extend(("semantic_hypothesis" if use_semantic else "hypothesis", x) for x in hypotheses)
        return hypotheses

    def evaluate(geometries: GeometryPair, prior_matches: Matches, use_semantic: bool) -> MatchingTrial:
        trial = run(options, geometries, prior_matches, use_semantic)
        records.append(("semantic_trial" if use_semantic else "trial", trial))
        return trial

    geometries = features0.view.geometry, features1.view.geometry
    with matcher.inference_context():
        for has_semantic in (False, True):
            SearchController(geometries, propose, evaluate, has_semantic, matcher.config.max_passes, options).run()
    for model, record in records:
        is_correct = classify_matches(record.matches, reference, max(features1.image.size))
        if record.statistics and is_correct is not None:
            yield Example(model, record.statistics, is_correct)


def _fit_weights(inputs: np.ndarray, labels: np.ndarray, regularization: float) -> np.ndarray:
    """Newton's method with an L2 penalty. The last column of `inputs` is the constant 1."""
    penalty, weights = np.diag([*[regularization] * (inputs.shape[1] - 1), 1e-3]), np.zeros(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        probability = (1 + np.tanh(inputs @ weights / 2)) / 2
        hessian = inputs.T * (probability * (1 - probability)) @ inputs + penalty
        weights -= np.linalg.solve(hessian, inputs.T @ (probability - labels) + penalty @ weights)
    return weights


def fit_logistic_model(examples: Sequence[Example], regularization: float = 5.0) -> dict[str, float]:
    """Return the weights of `predict_probability`.

    Every statistic is larger for better matches. One that gets a negative weight is dropped, so that the model stays
    monotonic on scenes unlike the examples.
    """
    names = np.array(list(examples[0].statistics))
    values = np.array([[example.statistics[name] for name in names] for example in examples], float)
    labels = np.array([example.is_correct for example in examples], float)
    while True:
        mean, std = values.mean(0), values.std(0) + 1e-6
        weights = _fit_weights(np.column_stack([(values - mean) / std, np.ones(len(values))]), labels, regularization)
        if weights[:-1].min(initial=0) >= 0:
            break
        names, values = np.delete(names, weights[:-1].argmin()), np.delete(values, weights[:-1].argmin(), axis=1)
    slopes = weights[:-1] / std
    model = {"bias": weights[-1] - slopes @ mean, **dict(zip(names.tolist(), slopes, strict=True))}
    return {name: round(float(weight), 4) for name, weight in model.items()}
