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

_HOSTS = ("127.0.0.1", "localhost", "::1")  # on any port, since a tunnel may change it
_NEIGHBOURS, _PATCH_SIDE = 18, 224
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Viewer:
    """The viewer binds its port when it is made."""

    def __init__(self, cohort: Cohort, options: Showing, port: int, at: str | None = None) -> None:
        self._shown = Shown(cohort, options)
        self._ids = list(dict.fromkeys(slide_id for own in self._shown.sets.values() for slide_id in own.slide_ids))
        self.columns = self._shown.columns
        self._ids += self._shown.predicted
        place = self._place(at) if at else ""
        self._token = secrets.token_urlsafe(24)
        self._searching = threading.Lock()
        self.app = app = flask.Flask(__name__, static_folder=None)
        app.before_request(self._guard)
        app.after_request(lambda response: response.headers.update(_HEADERS) or response)
        app.register_error_handler(Exception, _explained)
        app.add_url_rule("/", view_func=self._page)
        app.add_url_rule("/states", view_func=self._states)
        app.add_url_rule("/alive", "alive", lambda: "{}")
        for route in (self._slide, self._tile, self._layer, self._patch, self._values, self._similar):
            app.add_url_rule(f"/{route.__name__.lstrip('_')}/<int:number>", view_func=route)
        logging.getLogger("waitress").setLevel(logging.ERROR)  # it reports every queue of tiles
        try:
            self._server: Any = waitress.create_server(
                app, host="127.0.0.1", port=port, threads=8, max_request_body_size=1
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
        self._launcher = file = tempfile.NamedTemporaryFile("w", suffix=".html")  # noqa: SIM115  kept while we serve
        print(f'<meta http-equiv="refresh" content="0; url={self.address}">', file=file, flush=True)
        if any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))) or sys.platform != "linux":
            threading.Thread(target=webbrowser.open, args=[Path(file.name).as_uri()], daemon=True).start()

    def _place(self, at: str) -> str:
        """Turn SLIDE or SLIDE@X,Y into the end of the page's address."""
        match = None if at in self._ids else re.fullmatch(r"(.*)@(-?\d+),(-?\d+)", at, re.DOTALL)
        if (slide_id := match[1] if match else at) not in self._ids:
            raise RunError(f"There is no slide {slide_id!r}.", "Give --at a slide's id, perhaps followed by @X,Y.")
        return "#" + urlencode({"slide": slide_id} | ({"at": f"{match[2]},{match[3]}"} if match else {}))

    def _guard(self) -> None:
        if urlsplit(f"//{request.host}").hostname not in _HOSTS:
            abort(403, "This viewer answers only to localhost.")
        if not secrets.compare_digest(request.args.get("token", "").encode(), self._token.encode()):
            abort(403, "Open the whole address that `wsi-features view` printed, with its token.")

    def _page(self) -> str:
        self._shown.refresh()
        cohort = self._shown.cohort
        slides: list[dict[str, Any]] = [
            {"id": slide_id, "columns": self._shown.cells(slide_id)} for slide_id in self._ids
        ]
        for slide, slide_id in zip(slides, self._ids, strict=True):
            said = self._shown.predictions.get(slide_id, [])
            slide["errors"] = {item.title: item.error for item in said if item.error is not None}
            # A model of the covariates alone never saw the slide, so it cannot have missed anything on it.
            slide["is_missed"] = any(item.is_wrong for item in said if item.model[0] != "none")
        data = {"slides": slides, "subjects": list(self._shown.sets), "tile": TILE}
        return render("viewer.html", title=cohort.root.resolve().name, data=data)

    def _states(self) -> dict[str, str]:
        patch_set = self._subject()
        slide_ids = [*patch_set.slide_ids, *self._shown.predicted]
        return {name: self._shown.set_of(name, patch_set).outcome(name).state for name in slide_ids}

    def _slide(self, number: int) -> dict[str, Any]:
        layers = self._layers(number, afresh=True)
        slide_id = layers.slide.id
        outcome = layers.slide.patch_set.outcome(slide_id)
        about: dict[str, Any] = {name: getattr(outcome, name) for name in ("state", "patches", "reason", "remedy")}
        if outcome.sample_of:
            about["sample_of"] = outcome.sample_of
        about |= _of_chosen_patches(layers) if outcome.state == "done" else {}
        about |= {"layers": list(layers.offered), "has_features": "Features" in layers.offered, "extent": None}
        about["predictions"] = [
            item._asdict() | {"is_outdated": is_outdated(layers, item.folder)} for item in layers.predictions
        ]
        about |= {"why_absent": why_absent(layers), "unreadable_models": unreadable_models(layers)}
        if placed := layers.slide.placed:
            about |= {"extent": placed.extent, "side": placed.side, "mpp": layers.slide.attributes.get("level0_mpp")}
        if isinstance(pyramid := self._shown.pyramid(slide_id), Pyramid):
            return about | {"extent": pyramid.slide.info.levels[0][:2]}
        overlay = layers.slide.overlay() if placed else None
        return about | {"missing": pyramid, "overlay": overlay and data_address(overlay)}

    def _tile(self, number: int) -> flask.Response:
        level, column, row = (self._whole(name) for name in "zxy")
        return _picture(self._readable(number).jpeg(2**level, column, row) if level < 24 else None)

    def _layer(self, number: int) -> dict[str, Any]:
        make = self._layers(number).offered.get(request.args.get("name", ""))
        return make() if make else abort(404, "This slide has no such layer.")

    def _patch(self, number: int) -> flask.Response:
        x, y, side = map(self._whole, ("x", "y", "side"))
        slide = (pyramid := self._readable(number)).slide
        is_small = side > 0 and drawing.read_side(slide, side, _PATCH_SIDE)[1] <= MAX_READ_SIZE
        return _picture(
            encoded(drawing.patch_picture(pyramid.slide, (x, y), side, _PATCH_SIDE), "jpeg") if is_small else None
        )

    def _values(self, number: int) -> dict[str, Any]:
        layers, placed, row = self._clicked(number)
        x, y = placed.coords[row].tolist()
        patch = {"slide_id": layers.slide.id, "x": x, "y": y, "side": placed.side}
        return {"patch": patch, "values": list(layers.values_of(row))}

    def _clicked(self, number: int) -> tuple[SlideLayers, drawing.Placed, int]:
        """Find the row of the patch that a request points at."""
        layers = self._layers(number)
        placed, xy = layers.slide.placed, (self._whole("x"), self._whole("y"))
        if layers.slide.file is None:
            abort(404, "No features of that slide can be read.")
        row = patch_at(placed.coords, placed.side, xy) if placed else None
        if placed is None or row is None:
            abort(404, "No patch with features lies there.")
        return layers, placed, row

    def _similar(self, number: int) -> dict[str, Any]:
        layers, placed, row = self._clicked(number)
        features, slide_id, xy = layers.slide.patch_set, layers.slide.id, placed.coords[row].tolist()
        assert isinstance(features, FeatureSet)
        with self._searching:
            found = neighbours(features, slide_id, xy, _NEIGHBOURS, other_slides="others" in request.args)
        return {
            "patch": {"slide_id": slide_id, "x": xy[0], "y": xy[1], "side": placed.side},
            "found": [item._asdict() for item in found],
        }

    def _layers(self, number: int, *, afresh: bool = False) -> SlideLayers:
        slide_id = self._id(number)
        return self._shown.layers(self._shown.set_of(slide_id, self._subject()), slide_id, afresh=afresh)

    def _readable(self, number: int) -> Pyramid:
        return pyramid if isinstance(pyramid := self._shown.pyramid(self._id(number)), Pyramid) else abort(404, pyramid)

    def _id(self, number: int) -> str:
        return self._ids[number] if number < len(self._ids) else abort(404, "There is no such slide.")

    def _subject(self) -> PatchSet:
        self._shown.refresh()
        return self._shown.sets.get(request.args.get("of", "")) or abort(404, "There are no such features.")

    def _whole(self, name: str) -> int:
        value = request.args.get(name, -1, int)
        return value if 0 <= value < 10**8 else abort(400, f"{name} must be a whole number.")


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
    return flask.Response(jpeg, mimetype="image/jpeg") if jpeg else abort(404, "That lies off the slide.")


def _explained(error: Exception) -> flask.Response:
    text, status = (error.description, error.code) if isinstance(error, HTTPException) else (as_reportable(error), 500)
    return flask.Response(printable(str(text)), status, mimetype="text/plain")
