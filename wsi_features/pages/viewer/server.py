"""The viewer's web server. A request names a slide by its number in the cohort, and never by a path."""

import logging
import os
import re
import secrets
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import flask
import waitress
from flask import abort, request
from werkzeug.exceptions import HTTPException

from wsi_features.base.errors import RunError, UnitError, as_reportable, brief, printable
from wsi_features.base.options.reading import Showing
from wsi_features.engine.units import Empty
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.pictures import drawing
from wsi_features.features.similar import neighbours, patch_at
from wsi_features.pages.rendering import data_address, encoded, render
from wsi_features.pages.viewer.absences import is_outdated, unreadable_models, why_absent
from wsi_features.pages.viewer.layers import SlideLayers
from wsi_features.pages.viewer.shown import Shown
from wsi_features.pages.viewer.tiles import TILE, Pyramid
from wsi_features.slides.limits import MAX_READ_SIZE
from wsi_features.training.trained import NO_ENCODER

_HOSTS = ("127.0.0.1", "localhost", "::1")  # on any port, since a tunnel may change it
_NEIGHBOURS = 18
_PATCH_SIDE = 224
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Viewer:
    """The web server of `view`. Making one binds its port, and `serve` then answers requests."""

    def __init__(self, cohort: Cohort, options: Showing, port: int, at: str | None = None) -> None:
        self._shown = Shown(cohort, options)
        slide_ids: list[str] = []
        for patch_set in self._shown.sets.values():
            slide_ids += patch_set.slide_ids
        self._ids = [*dict.fromkeys(slide_ids), *self._shown.predicted]
        self.columns = self._shown.columns
        place = self._place(at) if at else ""
        self._token = secrets.token_urlsafe(24)
        self._searching = threading.Lock()
        self.app = self._make_app()
        logging.getLogger("waitress").setLevel(logging.ERROR)  # it reports every queue of tiles
        try:
            self._server: Any = waitress.create_server(
                self.app, host="127.0.0.1", port=port, threads=8, max_request_body_size=1
            )
        except (OSError, OverflowError, ValueError) as error:
            raise RunError(
                f"Cannot serve on the port {port}: {brief(error)}.", "Give --port 0 for a free one."
            ) from error
        self.port = int(self._server.effective_port)
        self.address = f"http://127.0.0.1:{self.port}/?token={self._token}{place}"

    def serve(self) -> None:
        self._server.run()

    def open_browser(self) -> None:
        # Through a private file, since other users can read a program's arguments.
        self._launcher = tempfile.NamedTemporaryFile("w", suffix=".html")  # noqa: SIM115  kept while we serve
        print(f'<meta http-equiv="refresh" content="0; url={self.address}">', file=self._launcher, flush=True)
        has_browser = any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
        if has_browser or sys.platform != "linux":
            threading.Thread(target=webbrowser.open, args=[Path(self._launcher.name).as_uri()], daemon=True).start()

    def _make_app(self) -> flask.Flask:
        app = flask.Flask(__name__, static_folder=None)
        app.before_request(self._guard)
        app.after_request(_with_headers)
        app.register_error_handler(Exception, _explained)
        app.add_url_rule("/", view_func=self._page)
        app.add_url_rule("/states", view_func=self._states)
        app.add_url_rule("/alive", "alive", lambda: "{}")
        app.add_url_rule("/slide/<int:number>", view_func=self._slide)
        app.add_url_rule("/tile/<int:number>", view_func=self._tile)
        app.add_url_rule("/layer/<int:number>", view_func=self._layer)
        app.add_url_rule("/patch/<int:number>", view_func=self._patch)
        app.add_url_rule("/values/<int:number>", view_func=self._values)
        app.add_url_rule("/similar/<int:number>", view_func=self._similar)
        return app

    def _place(self, at: str) -> str:
        """Turn SLIDE or SLIDE@X,Y into the end of the page's address."""
        match = None if at in self._ids else re.fullmatch(r"(.*)@(-?\d+),(-?\d+)", at, re.DOTALL)
        slide_id = match[1] if match else at
        if slide_id not in self._ids:
            raise RunError(f"There is no slide {slide_id!r}.", "Give --at a slide's id, perhaps followed by @X,Y.")
        fields = {"slide": slide_id}
        if match:
            fields["at"] = f"{match[2]},{match[3]}"
        return "#" + urlencode(fields)

    def _guard(self) -> None:
        if urlsplit(f"//{request.host}").hostname not in _HOSTS:
            abort(403, "This viewer answers only to localhost.")
        if not secrets.compare_digest(request.args.get("token", "").encode(), self._token.encode()):
            abort(403, "Open the whole address that `wsi-features view` printed, with its token.")

    def _page(self) -> str:
        self._shown.refresh()
        cohort = self._shown.cohort
        slides = [self._list_row(slide_id) for slide_id in self._ids]
        data = {"slides": slides, "subjects": list(self._shown.sets), "tile": TILE}
        return render("viewer.html", title=cohort.root.resolve().name, data=data)

    def _list_row(self, slide_id: str) -> dict[str, Any]:
        predictions = self._shown.predictions.get(slide_id, [])
        errors = {prediction.title: prediction.error for prediction in predictions if prediction.error is not None}
        # A model of the covariates alone never saw the slide, so it cannot have missed anything on it.
        is_missed = any(prediction.is_wrong for prediction in predictions if prediction.model[0] != NO_ENCODER)
        return {"id": slide_id, "columns": self._shown.cells(slide_id), "errors": errors, "is_missed": is_missed}

    def _states(self) -> dict[str, str]:
        patch_set = self._asked_set()
        slide_ids = [*patch_set.slide_ids, *self._shown.predicted]
        return {name: self._shown.set_of(name, patch_set).outcome(name).state for name in slide_ids}

    def _slide(self, number: int) -> dict[str, Any]:
        layers = self._layers(number, reload=True)
        slide_id = layers.slide.id
        outcome = layers.slide.patch_set.outcome(slide_id)
        about: dict[str, Any] = {name: getattr(outcome, name) for name in ("state", "patches", "reason", "remedy")}
        if outcome.sample_of:
            about["sample_of"] = outcome.sample_of
        if outcome.state == "done":
            about |= _of_chosen_patches(layers)
        about["layers"] = list(layers.offered)
        about["has_features"] = "Features" in layers.offered
        about["extent"] = None
        about["predictions"] = [
            prediction._asdict() | {"is_outdated": is_outdated(layers, prediction.folder)}
            for prediction in layers.predictions
        ]
        about["why_absent"] = why_absent(layers)
        about["unreadable_models"] = unreadable_models(layers)
        placed = layers.slide.placed
        if placed:
            about["extent"] = placed.extent
            about["side"] = placed.side
            about["mpp"] = layers.slide.attributes.get("level0_mpp")
        pyramid = self._shown.pyramid(slide_id)
        if isinstance(pyramid, Pyramid):
            about["extent"] = pyramid.slide.info.levels[0][:2]
            return about
        overlay = layers.slide.overlay() if placed else None
        about["missing"] = pyramid  # the reason
        about["overlay"] = data_address(overlay) if overlay else None
        return about

    def _tile(self, number: int) -> flask.Response:
        level = _whole_number("z")
        column = _whole_number("x")
        row = _whole_number("y")
        jpeg = self._readable(number).jpeg(2**level, column, row) if level < 24 else None
        return _picture(jpeg)

    def _layer(self, number: int) -> dict[str, Any]:
        make = self._layers(number).offered.get(request.args.get("name", ""))
        if not make:
            abort(404, "This slide has no such layer.")
        return make()

    def _patch(self, number: int) -> flask.Response:
        x = _whole_number("x")
        y = _whole_number("y")
        side = _whole_number("side")
        pyramid = self._readable(number)  # the slide stays open only while its pyramid is held
        is_small = side > 0 and drawing.read_side(pyramid.slide, side, _PATCH_SIDE)[1] <= MAX_READ_SIZE
        if not is_small:
            return _picture(None)
        patch = drawing.patch_picture(pyramid.slide, (x, y), side, _PATCH_SIDE)
        return _picture(encoded(patch, "jpeg"))

    def _values(self, number: int) -> dict[str, Any]:
        layers, placed, row = self._clicked(number)
        x, y = placed.coords[row].tolist()
        patch = {"slide_id": layers.slide.id, "x": x, "y": y, "side": placed.side}
        return {"patch": patch, "values": list(layers.values_of(row))}

    def _clicked(self, number: int) -> tuple[SlideLayers, drawing.Placed, int]:
        """Find the row of the patch that a request points at."""
        layers = self._layers(number)
        placed = layers.slide.placed
        xy = (_whole_number("x"), _whole_number("y"))
        if layers.slide.file is None:
            abort(404, "No features of that slide can be read.")
        row = patch_at(placed.coords, placed.side, xy) if placed else None
        if placed is None or row is None:
            abort(404, "No patch with features lies there.")
        return layers, placed, row

    def _similar(self, number: int) -> dict[str, Any]:
        layers, placed, row = self._clicked(number)
        features = layers.slide.patch_set
        slide_id = layers.slide.id
        xy = placed.coords[row].tolist()
        assert isinstance(features, FeatureSet)
        with self._searching:
            nearest = neighbours(features, slide_id, xy, _NEIGHBOURS, other_slides="others" in request.args)
        return {
            "patch": {"slide_id": slide_id, "x": xy[0], "y": xy[1], "side": placed.side},
            "found": [neighbour._asdict() for neighbour in nearest],
        }

    def _layers(self, number: int, *, reload: bool = False) -> SlideLayers:
        slide_id = self._id(number)
        patch_set = self._shown.set_of(slide_id, self._asked_set())
        return self._shown.layers(patch_set, slide_id, reload=reload)

    def _readable(self, number: int) -> Pyramid:
        pyramid = self._shown.pyramid(self._id(number))
        if not isinstance(pyramid, Pyramid):
            abort(404, pyramid)
        return pyramid

    def _id(self, number: int) -> str:
        if number >= len(self._ids):
            abort(404, "There is no such slide.")
        return self._ids[number]

    def _asked_set(self) -> PatchSet:
        """Return the features, or the bare patches, that the request asks about."""
        self._shown.refresh()
        patch_set = self._shown.sets.get(request.args.get("of", ""))
        if not patch_set:
            abort(404, "There are no such features.")
        return patch_set


def _whole_number(name: str) -> int:
    """Read one of the request's arguments."""
    value = request.args.get(name, -1, int)
    if not 0 <= value < 10**8:
        abort(400, f"{name} must be a whole number.")
    return value


def _with_headers(response: flask.Response) -> flask.Response:
    response.headers.update(_HEADERS)
    return response


def _of_chosen_patches(layers: SlideLayers) -> dict[str, Any]:
    """Count only the patches that --inside and --outside leave."""
    features = layers.slide.patch_set
    if not isinstance(features, FeatureSet) or not features.choice:
        return {}
    try:
        return {"patches": features.file(layers.slide.id).count}
    except Empty as error:
        return {"state": "empty", "patches": 0, "reason": str(error)}
    except UnitError as error:
        return {"state": "failed", "patches": 0, "reason": error.cause, "remedy": error.remedy}


def _picture(jpeg: bytes | None) -> flask.Response:
    if not jpeg:
        abort(404, "That lies off the slide.")
    return flask.Response(jpeg, mimetype="image/jpeg")


def _explained(error: Exception) -> flask.Response:
    if isinstance(error, HTTPException):
        return flask.Response(printable(str(error.description)), error.code, mimetype="text/plain")
    return flask.Response(printable(str(as_reportable(error))), 500, mimetype="text/plain")
