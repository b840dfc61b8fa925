from command_line import run


def test_it_removes_kernels_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("NEEDLEFISH_CACHE_DIR", str(tmp_path))
    digest = "0123456789abcdef" * 2
    others = {"notes.kernel", f"{digest}.txt", f"{digest}.kernel.old"}
    for name in (*others, f"{digest}.kernel"):
        (tmp_path / name).write_text("contents")
    (tmp_path / f"{digest}.kernel.Ab12Cd").touch()
    assert "holds no kernels" in run("clear-cache").out
    assert {path.name for path in tmp_path.iterdir()} == others


def test_a_missing_folder_is_clear_already(tmp_path, monkeypatch):
    monkeypatch.setenv("NEEDLEFISH_CACHE_DIR", str(tmp_path / "missing"))
    assert "holds no kernels" in run("clear-cache").out
