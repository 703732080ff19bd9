"""The protocols and methods as plain float64 loops with full sorts, written from the papers."""

from collections import defaultdict
from itertools import combinations

import numpy as np

METRICS = ("rank1", "rank5", "rank10", "mAP", "mAP_trapezoid", "mINP")


def list_metrics(distances, right):
    hits = right[np.argsort(distances, kind="stable")]
    plain = trapezoid = found = 0
    for place in np.flatnonzero(hits):
        before = found / place if place else 1
        found += 1
        plain += found / (place + 1)
        trapezoid += (before + found / (place + 1)) / 2
    cmc = [hits[:rank].any() for rank in (1, 5, 10)]
    return 100 * np.array([*cmc, plain / found, trapezoid / found, found / (place + 1)])


def distances(views, gallery):
    return np.linalg.norm(views[:, None] - gallery, axis=-1)


def probe_metrics(method, views, gallery, right, distances=distances):
    if method in ("mean", "max"):
        return list_metrics(distances(getattr(views, method)(0)[None], gallery)[0], right)
    each = distances(views, gallery)
    if method == "single":
        return np.mean([list_metrics(row, right) for row in each], axis=0)
    if method == "score":
        return list_metrics(each.mean(0), right)
    probability = np.exp(-each) / np.exp(-each).sum(1, keepdims=True)
    return list_metrics(each[probability.argmax(0), np.arange(len(gallery))], right)


def subsets(items):
    return [part for size in range(1, len(items) + 1) for part in combinations(items, size)]


def probes(
    arrays, protocol, gallery_cameras=1, max_query_cameras=0, min_people=1, any_gallery_camera=False
):
    """Yield (query rows, gallery mask). Each person has at most one query in a camera."""
    person, camera = arrays["gallery_person"], arrays["gallery_camera"]
    query = {
        key: row for row, key in enumerate(zip(arrays["query_person"], arrays["query_camera"]))
    }
    cameras, people = sorted({*camera, *arrays["query_camera"]}), set(arrays["query_person"])
    if protocol == "cmc":
        for (who, where), row in query.items():
            kept = ~((person == who) & (camera == where))
            if (person[kept] == who).any():
                yield [row], kept
    elif protocol == "vsp":
        for asking in subsets(cameras):
            kept = ~np.isin(camera, asking)
            able = [p for p in people if all((p, c) in query for c in asking) and p in person[kept]]
            if len(able) >= min_people and len(asking) <= (max_query_cameras or len(cameras)):
                yield from (([query[p, c] for c in asking], kept) for p in able)
    else:
        for fixed in combinations(cameras, gallery_cameras):
            others = [c for c in cameras if c not in fixed]
            enough = any if any_gallery_camera else all
            found = [p for p in people if enough(p in person[camera == c] for c in fixed)]
            for pool in combinations(others, max_query_cameras or len(others)):
                able = [p for p in found if all((p, c) in query for c in pool)]
                for asking in subsets(pool) if len(able) >= min_people else ():
                    yield from (
                        ([query[p, c] for c in asking], np.isin(camera, fixed)) for p in able
                    )


def rows(arrays, protocol, method, **rules):
    """Return {k: (queries, metrics)}."""
    by_k = defaultdict(list)
    query, gallery = (arrays[f"{split}_features"].astype(float) for split in ("query", "gallery"))
    for views, kept in probes(arrays, protocol, **rules):
        right = arrays["gallery_person"][kept] == arrays["query_person"][views[0]]
        by_k[len(views)].append(probe_metrics(method, query[views], gallery[kept], right))
    return {k: (len(values), np.mean(values, axis=0)) for k, values in by_k.items()}


def rerank(query, gallery, k1=20, k2=6, mix=0.3):
    """Zhong et al. (2017), with dense matrices."""
    points = np.concatenate([query, gallery]).astype(float)
    original = distances(points, points) ** 2
    original /= original.max(1, keepdims=True)
    order = np.argsort(original, axis=1)

    def reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    weights = np.zeros_like(original)
    for i in range(len(points)):
        members = core = reciprocal(i, k1)
        for candidate in (reciprocal(j, round(k1 / 2)) for j in core):
            if len(candidate & core) > 2 / 3 * len(candidate):
                members = members | candidate
        weights[i, list(members)] = np.exp(-original[i, list(members)])
    weights = (weights / weights.sum(1, keepdims=True))[order[:, :k2]].mean(1)
    a, b = weights[: len(query), None], weights[len(query) :]
    jaccard = 1 - np.minimum(a, b).sum(-1) / np.maximum(a, b).sum(-1)
    return (1 - mix) * jaccard + mix * original[: len(query), len(query) :]


def links(vectors, camera, chance):
    """The equations of docs/adaptive.md, one crop at a time."""
    crops, similarity = range(len(vectors)), vectors @ vectors.T
    margin, near = (similarity - chance) / (1 - chance), []
    for i in crops:
        others = sorted((j for j in crops if j != i), key=lambda j: -similarity[i, j])
        by_camera = [[j for j in others if camera[j] == c][:6] for c in set(camera)]
        near.append([j for j in others if any(j in own for own in by_camera)][:32])
    novel = margin * np.clip((0.95 - margin) / 0.15, 0, 1)

    def best(values, same):
        own = ([values[i, j] for j in near[i] if (camera[i] == camera[j]) == same] for i in crops)
        return np.mean([max([0, *each]) for each in own])

    across, within, nearest = best(novel, False), best(novel, True), best(margin, True)
    evidence = {False: across * min(1, across / (0.85 * nearest)), True: within}
    temperature = 0.4 * np.std([similarity[i, near[i][:16]] for i in crops])

    def belief(i, j):
        rivals = [
            similarity[i, near[i][7]],
            *(similarity[i, k] for k in near[i] if camera[k] == camera[j]),
        ]
        return np.exp(similarity[i, j] / temperature) / np.exp(np.array(rivals) / temperature).sum()

    weights = np.zeros(similarity.shape)
    for i in crops:
        for j in near[i][:16]:
            strictest = max(0.35, nearest - 0.2)
            needed = np.interp(evidence[camera[i] == camera[j]], (0.3, 0.55), (strictest, -0.3))
            trust = np.clip((margin[i, j] - needed) / 0.4, 0, 1)
            weights[i, j] = trust * min(1, np.sqrt(belief(i, j) * belief(j, i)))
    return weights


def average_linkage(weights, threshold):
    """Merge the two clusters of the highest mean weight, one pair at a time."""
    weights, clusters = weights + weights.T, [[node] for node in range(len(weights))]
    while len(clusters) > 1:
        mean, a, b = max(
            (np.mean([weights[i, j] for i in clusters[a] for j in clusters[b]]), a, b)
            for a, b in combinations(range(len(clusters)), 2)
        )
        if mean <= threshold:
            break
        clusters[a] += clusters.pop(b)
    return {frozenset(cluster) for cluster in clusters}


def bcubed(group, person):
    precisions, recalls = [], []
    for own in zip(group, person):
        both = sum(other == own for other in zip(group, person))
        precisions.append(both / list(group).count(own[0]))
        recalls.append(both / list(person).count(own[1]))
    return np.mean(precisions), np.mean(recalls)
