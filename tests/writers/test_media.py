import json
import math
import pickle
from contextlib import suppress

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

import olympus_obs as oo
from olympus_obs.runs.media import media_in
from tests.writers.counting import pixels_of

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
RGB[0, 0] = 0, 255, 7
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.fixture
def stored(tmp_path):
    def read(value):
        path = pickle.loads(pickle.dumps(value)).to_file(tmp_path / "v1.5")
        assert path.stem == "v1.5"
        if path.suffix == ".png":
            with PIL.Image.open(path) as image:
                return np.asarray(image)
        return json.loads(path.read_text()) if path.suffix == ".json" else path.read_bytes()

    return read


@pytest.mark.parametrize(
    "picture",
    [
        *(RGB, CHW, CHW.numpy(), torch.from_numpy(RGB), RGB[None], CHW[None], [CHW]),
        *(RGB / 255, CHW.float(), CHW.long(), CHW / 127.5 - 1, (CHW / 255 - 0.45) / 0.22),
        *((CHW / 255).requires_grad_(), CHW.bfloat16(), PIL.Image.fromarray(RGB), RGB.tolist()),
    ],
)
def test_every_way_to_give_a_picture_gives_that_picture(stored, picture):
    assert np.array_equal(stored(oo.Image(picture)), RGB)


@pytest.mark.parametrize(
    ("pixels", "options", "levels"),
    [
        ([0.2, 0.4], {}, [51, 102]),
        ([-1e-7, 0.2], {}, [0, 51]),
        ([0.6, 1.0001], {}, [153, 255]),
        ([1.0000001, 1.0000001], {}, [255, 255]),
        ([-1e-5, 0, 4e-5], {}, [0, 51, 255]),
        ([False, True], {}, [0, 255]),
        ([0, 1, 5], {}, [0, 51, 255]),
        ([200.0, 200.0], {}, [200, 200]),
        ([math.nan, -math.inf, math.inf, 0.2], {}, [0, 0, 255, 51]),
        ([-1e308, 1e308], {}, [0, 255]),
        ([-0.6, 0.2, 9], {"value_range": (-1, 1)}, [51, 153, 255]),
    ],
)
def test_grey_levels(stored, pixels, options, levels):
    assert stored(oo.Image(np.array([pixels]), **options)).tolist() == [levels]


def test_where_both_ends_could_be_channels_the_type_decides(stored):
    x = torch.zeros(3, 5, 4)
    assert (stored(oo.Image(x)).shape, stored(oo.Image(x.numpy())).shape) == ((5, 4, 3), (3, 5, 4))


def test_a_batch_is_one_grid(stored):
    batch = torch.arange(1, 4, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 1, 1, 2)
    grid = [[1, 1, 0, 0, 2, 2], [0] * 6, [0] * 6, [3, 3, 0, 0, 0, 0]]
    assert stored(oo.Image(batch)).tolist() == stored(oo.Image(list(batch[:, 0]))).tolist() == grid
    assert str(oo.Image(batch)) == "<image 6x4>"


def test_pillow_images_in_a_list_stay_apart_and_deep_ones_keep_their_levels(stored):
    greys = [PIL.Image.new("L", (2, 1), level) for level in (1, 2, 3)]
    assert stored(oo.Image(greys))[::3, ::4].tolist() == [[1, 2], [3, 0]]
    deep = PIL.Image.fromarray(np.array([[0, 1000, 5000]], np.uint16))
    assert stored(oo.Image(deep)).tolist() == [[0, 51, 255]]


def test_a_figure_is_drawn_when_the_image_is_made(stored):
    figure = Figure((2, 1), 50, facecolor="red")
    image = oo.Image(figure)
    figure.set_facecolor("blue")
    assert np.array_equal(stored(image), np.tile([255, 0, 0, 255], (50, 100, 1)))


@pytest.mark.parametrize(
    "shape", [(), (9,), (5, 8, 8), (2, 5, 8, 8), (1, 1, 3, 8, 8), (0, 3, 8, 8)]
)
def test_a_shape_that_is_no_picture_is_refused_with_those_that_work(shape):
    with pytest.raises(ValueError, match=r"no picture.*\(N, C, H, W\)"):
        oo.Image(torch.zeros(shape))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oo.Image("cat.png"), "Image takes a tensor"),
        (lambda: oo.Image([CHW, CHW[:1]]), "differ in shape"),
        (lambda: oo.Image(RGB, value_range=1), "value_range"),
        (lambda: oo.Text(["a"]), "Text takes a str, not a list"),
        (lambda: oo.Histogram(torch.zeros(2, dtype=torch.cfloat)), "complex"),
        (lambda: oo.Histogram([1], bins=0), "bins"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_text_is_stored_as_it_is(stored):
    text = "<script>é\r\n\x1b"
    assert (stored(oo.Text(text)).decode(), str(oo.Text(text))) == (text, text)


def test_a_histogram_is_numpys_with_what_is_not_finite_apart(stored):
    x = torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    counts, edges = np.histogram(x.double().numpy(), 10)
    found = stored(
        oo.Histogram(torch.cat([x.view(-1), torch.tensor([math.nan, math.inf])]), bins=10)
    )
    assert found == {"edges": pytest.approx(edges), "counts": counts.tolist(), "not_finite": 2}


@pytest.mark.parametrize(
    "x", [[], [math.nan], [3, 3], [1e300] * 2, [-1e308, 1e308], [1, 1 + 3e-16]]
)
def test_a_histogram_of_extremes_counts_them_all(stored, x):
    found = stored(oo.Histogram(x))
    assert sum(found["counts"]) + found["not_finite"] == len(x)
    assert len(set(found["edges"])) == len(found["counts"]) + 1 > 1


def publish_notes(folder, until=6):
    saver = oo.Checkpointer(folder, {}).every(global_step=3)
    with suppress(InterruptedError), oo.ObserverList(oo.Logger(folder), saver) as obs:
        for step in obs.steps(6):
            if step > until:
                raise InterruptedError
            obs.publish(note=oo.Text(f"{step} of {until}"))
    return [(folder / row["note"]).read_text() for row in oo.read_log(folder)]


def test_files_are_wound_back_with_their_rows_and_leave_with_their_run(tmp_path):
    publish_notes(tmp_path, until=5)
    (tmp_path / "media/mine.png").touch()
    assert publish_notes(tmp_path) == [f"{s} of {5 if s <= 3 else 6}" for s in range(1, 7)]
    rewound = sorted(path.read_text() for path in (tmp_path / "rewound/1/media").iterdir())
    assert rewound == ["4 of 5", "5 of 5"]
    list(oo.ObserverList(oo.Logger(tmp_path)).steps(1))
    assert [path.name for path in (tmp_path / "media").iterdir()] == ["mine.png"]
    assert len(list((tmp_path / "previous/1/media").iterdir())) == 6


def test_any_name_gets_a_file_of_its_own_inside_media(tmp_path):
    names = ["a/b", "a_b", "A_b", "../../up", "", "é" * 300, "C:\\x\n", "\udc80", "epoch"]
    obs = oo.ObserverList(oo.Logger(tmp_path))
    list(obs.steps(1))
    values = {name: oo.Text(str(number)) for number, name in enumerate(names)}
    obs.publish(**values, many=[oo.Text("9"), {"x": oo.Text("10")}])
    files = media_in(oo.read_log(tmp_path)[-1])
    assert list(files) == [*names[:-1], "epoch_", "many_0", "many_1_x"]
    assert [int((tmp_path / file.path).read_text()) for file in files.values()] == list(range(11))
    assert len(list((tmp_path / "media").iterdir())) == 11


def test_a_bare_large_tensor_is_left_out_with_one_warning(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path))
    with pytest.warns(oo.ObserverWarning, match=r"'picture'.*\(3, 256, 256\).*Image") as caught:
        for step in obs.steps(2):
            obs.publish(picture=torch.zeros(3, 256, 256), other=step)
    obs.publish(counts=torch.ones(400, 400, dtype=torch.int))
    *rows, last = oo.read_log(tmp_path)
    assert [(row["other"], "picture" in row) for row in rows] == [(1, False), (2, False)]
    assert (len(caught), last["counts"]) == (1, [[1] * 400] * 400)


def test_a_bare_figure_or_pillow_image_is_logged_as_a_picture(tmp_path):
    import PIL.Image
    from matplotlib.figure import Figure

    obs = oo.ObserverList(oo.Logger(tmp_path))
    for _ in obs.steps(1):
        obs.publish(figure=Figure((1, 2), 10), photos=[PIL.Image.new("L", (3, 4))])
    files = media_in(oo.read_log(tmp_path)[0])
    sizes = {name: np.shape(pixels_of(tmp_path / file.path))[:2] for name, file in files.items()}
    assert sizes == {"figure": (20, 10), "photos_0": (4, 3)}
