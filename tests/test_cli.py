from censjax.cli import main


def test_demo_fits_both_estimators(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "15,992 used of 15,992" in printed and "missing IQ, modelled" in printed
