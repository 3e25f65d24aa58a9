"""The viewer says what the results page says of a patient who is referred."""

from wsi_features.evaluation.slide_answers import read_predictions


def test_a_referred_patient_gets_no_class_and_is_no_miss(tmp_path):
    (tmp_path / "predictions.csv").write_text(
        "encoder,model,case_id,label,prediction,p_normal,p_tumour,call,max_error\n"
        "a,linear,p1,tumour,normal,0.6,0.4,refer,0.1\n"
        "a,linear,p2,tumour,normal,0.9,0.1,normal,0.1\n"
    )
    by_slide = read_predictions({"model": tmp_path}, {"s1": "p1", "s2": "p2"})

    [referred] = by_slide["s1"]
    assert referred.words == "no class, and refers this patient (normal 0.600, tumour 0.400)."
    assert not referred.is_wrong

    [called] = by_slide["s2"]
    assert called.words == "normal (normal 0.900, tumour 0.100). That is wrong: it is tumour."
    assert called.is_wrong
