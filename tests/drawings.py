"""Annotation files as QuPath and ASAP write them, from boxes (left, top, right, bottom) by class name."""

import json

import shapely


def qupath(boxes, old=False):
    """GeoJSON text. Old versions of QuPath write a bare list, and spell one key differently."""
    type_key = "object_type" if old else "objectType"
    features = [
        {
            "type": "Feature",
            "geometry": shapely.box(*box).__geo_interface__,
            "properties": {type_key: "annotation", "classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    if old:
        return json.dumps(features)
    return json.dumps({"type": "FeatureCollection", "features": features})


def asap(boxes, point="."):
    """XML text, with `point` as the decimal separator."""

    def annotation(group, box):
        corners = list(enumerate(shapely.box(*box).exterior.coords[:4]))
        shuffled = corners[::2] + corners[1::2]  # a reader must follow the attribute Order
        text = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in shuffled)
        return f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>{text}</Coordinates></Annotation>'

    body = "".join(annotation(group, box) for group, box in boxes.items()).replace(".", point)
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"
