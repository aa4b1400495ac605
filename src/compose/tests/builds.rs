use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn a_build_needs_the_profiles_consent() {
    let project = Project { allowed: Allowed::default(), ..Project::new() };
    let message = project.refusal(web("build: ."));
    assert!(
        message.contains("services.web.build: ") && message.contains("compose_build = true"),
        "{message}"
    );
}

#[test]
fn a_build_can_tag_only_an_image_of_its_own_session() {
    let project = Project::new();
    let file = web(
        "build: {tags: ['redis:8'], pull: true, args: [PATH, DEBUG_PORT]}\n^  worker: {image: 'app:latest'}",
    );
    let services = &project.render(&project.check(file).unwrap())["services"];
    assert_eq!([&services["web"]["image"], &services["worker"]["image"]], ["berth.invalid/p:web"; 2]);
    let build = &services["web"]["build"];
    assert_eq!(build["args"], json!({"BUILDKIT_CACHE_MOUNT_NS": "p", "DEBUG_PORT": "9230"}));
    assert_eq!((build.get("tags"), build.get("pull")), (None, None));
}

#[test]
fn a_context_is_copied_without_what_is_ignored_or_behind_a_link() {
    let project = Project::new();
    let kept = ["src/main.js", "src/a.log", "docs/keep.md", "deep/er/keep.txt"];
    let ignored = ["a.log", "node_modules/a/b", "docs/other.md", "src/a.tmp", "docs/keep.tmp"];
    kept.iter().chain(&ignored).for_each(|path| project.write(path, path));
    project.write(
        ".dockerignore",
        "\u{feff}*.log\r\n./node_modules/\ndocs\n!docs/keep.*\ndeep\n!deep/*/keep.txt\n**/*.tmp\nsrc/*.{js,ts}\n",
    );
    fs::set_permissions(project.workspace.join("src/main.js"), PermissionsExt::from_mode(0o4755)).unwrap();
    let checked = project.check(web("build: .")).unwrap();
    project.write("../builds/web/context/stale", "");
    checked.stage_builds(&project.workspace, &project.builds()).unwrap();

    let build = &project.render(&checked)["services"]["web"]["build"];
    let [context, dockerfile] = ["context", "dockerfile"].map(|key| Path::new(build[key].as_str().unwrap()));
    assert_eq!(fs::read_to_string(dockerfile).unwrap(), "FROM scratch\n");
    kept.iter().for_each(|path| assert_eq!(&fs::read_to_string(context.join(path)).expect(path), path));
    for path in ignored.iter().chain(&["stale", "node_modules"]) {
        assert!(!context.join(path).exists(), "{path}");
    }
    assert!(context.join("out").is_symlink() && context.join("linked.env").is_symlink());
    assert_eq!(context.join("src/main.js").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}

#[test]
fn a_context_that_became_a_link_after_the_check_is_not_copied() {
    let project = Project::new();
    let checked = project.check(web("build: {context: src, dockerfile_inline: FROM scratch}")).unwrap();
    let stage = || checked.stage_builds(&project.workspace, &project.builds()).unwrap_err().message;
    project.link("src/.dockerignore", "../../outside/a.env");
    assert!(stage().contains("leaves the workspace"));

    fs::remove_dir_all(project.workspace.join("src")).unwrap();
    project.link("src", "../outside");
    assert!(stage().starts_with("services.web.build: "));
    assert_eq!(fs::read_dir(project.builds().join("web/context")).unwrap().count(), 0);
}
