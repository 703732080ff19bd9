import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid_jax import UserError
from reid_jax.data import samplers
from reid_jax.data.augment import Augmentation, augment, resize
from reid_jax.labels import codes

seeds, steps = st.integers(0, 2**31), st.integers(0, 10**6)


def labels(seed):
    """Eight people, some with one image or one camera, and the first two in two cameras."""
    rng = np.random.default_rng(seed)
    person = np.r_[0, 1, np.arange(8), rng.integers(6, size=25)]
    return person, np.r_[0, 0, 1, 1, rng.integers(4, size=31)]


def test_classes_follow_the_natural_order_of_names():
    assert codes(np.array(["9000", "5", "122", "5"])).tolist() == [2, 0, 1, 0]
    assert codes(np.array(["c10", "c2", "007", "7", "guest_a"])).tolist() == [3, 2, 0, 1, 4]


@given(seeds, st.integers(1, 20))
def test_random_batches_are_full_and_use_each_image_once_an_epoch(seed, batch):
    sample = samplers.RandomImages(np.arange(9), batch, 1, seed)
    rows = np.concatenate([sample(step)["rows"] for step in range(9)])
    assert (np.sort(rows.reshape(batch, 9)) == np.arange(9)).all()


@given(seeds, steps)
def test_a_batch_holds_distinct_people_and_repeats_images_only_when_it_must(seed, step):
    person, _ = labels(seed)
    rows = samplers.PKSampler(person, 5, 3, seed)(step)["rows"].reshape(5, 3)
    assert len(set(person[rows[:, 0]])) == 5
    for own in rows:
        assert len(set(person[own])) == 1
        assert len(set(own)) == min(3, (person == person[own[0]]).sum())


@given(seeds, steps)
def test_pairs_cross_cameras_where_they_can(seed, step):
    person, camera = labels(seed)
    rows = samplers.CrossCameraPairs(person, camera, camera == 1, 8, seed)(step)["rows"]
    for a, b in rows.reshape(-1, 2):
        assert person[a] == person[b]
        assert (camera[a] != camera[b]) == (len(set(camera[person == person[a]])) > 1)
        assert camera[b] != 1 or camera[a] == 1


@given(seeds, steps)
def test_a_sequence_is_every_other_camera_in_order(seed, step):
    person, camera = labels(seed)
    batch = samplers.CameraSequences(person, camera, 6, seed)(step)
    for (positive, *views), mask in zip(batch["rows"], batch["mask"]):
        views = np.array(views)[mask]
        others = set(camera[person == person[positive]]) - {camera[positive]}
        assert camera[views].tolist() == sorted(others) and others
        assert (person[views] == person[positive]).all()


@given(seeds, steps)
def test_a_batch_depends_on_its_step_and_not_on_those_before(seed, step):
    person, camera = labels(seed)
    for make in (
        lambda: samplers.RandomImages(person, 8, 1, seed),
        lambda: samplers.PKSampler(person, 4, 2, seed),
        lambda: samplers.CameraSequences(person, camera, 4, seed),
    ):
        used = make()
        used(step + 7)
        np.testing.assert_array_equal(used(step)["rows"], make()(step)["rows"])


@pytest.mark.parametrize(
    "make",
    [
        lambda person, camera, seed: samplers.RandomImages(person, len(person), 1, seed),
        lambda person, camera, seed: samplers.PKSampler(person, 4, 2, seed),
        lambda person, camera, seed: samplers.CrossCameraPairs(person, camera, camera < 1, 4, seed),
    ],
)
def test_batches_vary_with_step_and_seed_and_reach_every_image_under_its_own_label(make):
    person, camera = labels(0)
    batches = [make(person, camera, seed)(step) for seed in (0, 1) for step in range(100)]
    assert len({tuple(batch["rows"]) for batch in batches}) > 190
    assert set(np.concatenate([batch["rows"] for batch in batches])) == set(range(len(person)))
    assert all((batch["person"] == person[batch["rows"]]).all() for batch in batches)


def test_any_image_of_someone_seen_by_two_cameras_can_be_the_positive():
    person, camera = labels(0)
    sample = samplers.CameraSequences(person, camera, 6, 0)
    positives = np.concatenate([sample(step)["rows"][:, 0] for step in range(200)])
    usable = [len(set(camera[person == each])) > 1 for each in person]
    assert set(positives) == set(np.flatnonzero(usable))


def test_too_few_people_are_refused_with_both_numbers():
    with pytest.raises(UserError, match=r"16 people.*only 3"):
        samplers.PKSampler(np.arange(3), 16, 4, 0)


IMAGES = np.random.default_rng(0).integers(1, 255, (64, 16, 8, 3), np.uint8)


def augmented(size=(16, 8), images=IMAGES, **settings):
    changed = jax.jit(augment, static_argnums=(2, 3))
    return np.asarray(
        changed(jax.random.key(0), images, size, Augmentation(**{"flip": 0.0, **settings}))
    )


def test_without_augmentation_training_sees_what_embedding_sees():
    np.testing.assert_allclose(augmented((32, 16)), resize(IMAGES, (32, 16)), atol=1e-6)


def test_flips_and_shifts_move_whole_pixels():
    flipped = np.isclose(augmented(flip=0.5), IMAGES[:, :, ::-1] / 255).all((1, 2, 3))
    assert 16 < flipped.sum() < 48
    padded, places = np.pad(IMAGES / 255, ((0, 0), (2, 2), (2, 2), (0, 0))), set()
    for actual, source in zip(augmented(shift=0.125), padded):
        (place,) = (
            p for p in np.ndindex(5, 5) if np.allclose(actual, source[p[0] :, p[1] :][:16, :8])
        )
        places.add(place)
    assert len(places) > 12


def test_a_crop_keeps_its_share_of_each_side():
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None, None], (8, 200, 100, 3))
    crops = 255 * augmented((200, 100), ramp, crop=0.89)
    np.testing.assert_allclose(np.ptp(crops, axis=(1, 2, 3)), 0.89 * 199, atol=1)
    assert crops.min((1, 2, 3)).std() > 2


def test_erasing_covers_a_part_of_some_images():
    erased = ~np.isclose(augmented(erase=0.5), IMAGES / 255).all(-1)
    assert 16 < erased.any((1, 2)).sum() < 48 and erased.mean((1, 2)).max() < 0.55
