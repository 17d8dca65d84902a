def test_an_image_needs_no_command_and_waits_for_a_runtime(shared_site):
    flags = ["--image", "busybox", "--mount", "/data:/in:ro", "--wait-for-nodes"]
    job = shared_site.out("submit", *flags).strip()
    shown, why = shared_site.out("show", job), shared_site.out("why", job)
    shared_site.out("cancel", job)

    assert "busybox" in shown
    assert "/data:/in:ro" in shown
    assert "install Apptainer" in why or "--allow-mount" in why
