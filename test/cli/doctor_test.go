package cli_test

import (
	"os"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestDoctorOnAWorkingMachine(t *testing.T) {
	got := sandboxtest.NewFresh(t, "").Run("", "doctor")
	wantPrinted(t, got, 0, "ok    user namespaces", "ok    subordinate ids", "ok    cgroups", "ok    overlay",
		"ok    sandbox", "ok    install network", "Sandboxes can run.")
}

func TestDoctorShowsWhatIsInsecure(t *testing.T) {
	got := sandboxtest.NewFresh(t, "insecure: [no-cgroups, single-uid]").Run("", "doctor")
	wantPrinted(t, got, 0, "warn  subordinate ids", "[single-uid]", "warn  cgroups", "[no-cgroups]", "ok    sandbox", "see the warnings")
}

func TestDoctorWithoutIDHelpers(t *testing.T) {
	env := sandboxtest.NewFresh(t, "")
	env.Vars = []string{"PATH=/nowhere"}
	if os.Geteuid() == 0 {
		wantPrinted(t, env.Run("", "doctor"), 0, "ok    subordinate ids") // root needs none
		return
	}
	wantPrinted(t, env.Run("", "doctor"), 1, "FAIL  subordinate ids", "apt-get install uidmap", "ok    cgroups", "skip  sandbox")
	wantMessage(t, env.Run("", "run", script(t, "")), 125, "uidmap", "sandboxd doctor")
}

// Each case damages a user and mount namespace of its own, and runs doctor as its root, who has no other ids.
func TestDoctorOnBrokenMachines(t *testing.T) {
	const noNamespaces = "echo 0 >/proc/sys/user/max_user_namespaces"
	for name, tc := range map[string]struct {
		damage string
		code   int
		want   []string
	}{
		"no user namespaces": {noNamespaces, 1, []string{"FAIL  user namespaces", "sysctl -w user.max_user_namespaces", "skip  sandbox", "Sandboxes cannot run"}},
		// Only Ubuntu's kernel has the rule, so its switch is staged and the refusal comes from the limit.
		"AppArmor": {
			noNamespaces + "; mount -t tmpfs none /proc/sys; mkdir /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
			1, []string{"FAIL  AppArmor", `profile sandboxd-local "` + sandboxtest.Binary(t) + `" flags=(unconfined)`, "userns,", "apparmor_parser --replace"},
		},
		"masked /proc in a container": {
			"mount --bind /dev/null /proc/timer_list; mount -t tmpfs none /run; touch /run/.containerenv",
			1, []string{"FAIL  user namespaces", "masked", "inside one (Podman)", "systempaths=unconfined"},
		},
		"too few ids": {"export SANDBOXD_INSECURE=[]", 1, []string{"FAIL  subordinate ids", "larger range"}},
		"no room for the gateway": {
			"echo 1 >/proc/sys/user/max_net_namespaces", 0, []string{"ok    sandbox", "warn  install network", "max_net_namespaces"},
		},
		"no cgroups": {
			"mount -t tmpfs -o ro none /sys/fs/cgroup",
			1, []string{"FAIL  cgroups", "fix:", "no-cgroups", "ok    overlay", "skip  sandbox"},
		},
		"data on an overlay": {
			`mkdir l u w m; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr none m; export SANDBOXD_DATA_DIR=m/data`,
			1, []string{"FAIL  overlay", "fix: put the data directory on ext4"},
		},
		"noexec":                {"mkdir m; mount -t tmpfs -o noexec none m; export SANDBOXD_DATA_DIR=m", 1, []string{"FAIL  data directory", "noexec"}},
		"small disk":            {"mkdir m; mount -t tmpfs -o size=8m none m; export SANDBOXD_DATA_DIR=m", 1, []string{"FAIL  data directory", "disk_reserve"}},
		"no network namespaces": {"echo 0 >/proc/sys/user/max_net_namespaces", 1, []string{"FAIL  sandbox", "max_net_namespaces"}},
	} {
		t.Run(name, func(t *testing.T) {
			line := `exec unshare --user --map-root-user --mount bash -ec "$1; exec \"\$0\" doctor" "$0"`
			cmd := shell(t, sandboxtest.NewFresh(t, "insecure: single-uid"), line, tc.damage)
			cmd.Dir = sandboxtest.TempDir(t)
			wantPrinted(t, sandboxtest.Capture(t, cmd), tc.code, tc.want...)
		})
	}
}
