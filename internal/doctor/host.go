package doctor

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func (d *doctor) kernel() {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	release := unix.ByteSliceToString(name.Release[:])
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err == nil && (major > 5 || major == 5 && minor >= 15) {
		d.add(passed, "kernel", "Linux "+release)
		return
	}
	// Not a failure by itself: a distribution may have backported what we need.
	d.add(warned, "kernel", "Linux "+release+" is older than 5.15")
	d.fix("upgrade the kernel")
}

// namespaces reports how the start of the supervisor went. That error holds the fix, but for AppArmor's.
func (d *doctor) namespaces(err error) bool {
	if err == nil {
		d.add(passed, "user namespaces", "made one, and mounted in it")
	} else {
		d.add(failed, "user namespaces", err.Error())
	}
	rule, _ := os.ReadFile("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
	switch {
	case string(bytes.TrimSpace(rule)) != "1":
		d.add(passed, "AppArmor", "does not restrict user namespaces")
	case err == nil:
		d.add(passed, "AppArmor", "restricts user namespaces, and allows ours")
	default:
		d.add(failed, "AppArmor", "allows user namespaces only to programs that have a profile")
		d.fix("paste this into a shell (whoever can replace the binary gets the same permission):\n\n" + installProfile())
	}
	return err == nil
}

//go:embed sandboxd.apparmor
var profile string

const packagedBinary = "/usr/bin/sandboxd"

// installProfile is a script that installs the profile for this binary.
func installProfile() string {
	text, file := profile, "/etc/apparmor.d/sandboxd"
	if binary, err := os.Executable(); err == nil && binary != packagedBinary {
		// Under another name, so that it and the package's profile can both be there.
		text = strings.Replace(profile, "sandboxd "+packagedBinary, "sandboxd-local "+quoteForAppArmor(binary), 1)
		file += "-local"
	}
	return fmt.Sprintf("sudo tee %s >/dev/null <<'EOF'\n%sEOF\nsudo apparmor_parser --replace %[1]s\n", file, text)
}

// quoteForAppArmor writes each byte that could mean something to AppArmor, or end a here-document, in octal.
func quoteForAppArmor(path string) string {
	var quoted strings.Builder
	for _, b := range []byte(path) {
		if b < ' ' || strings.IndexByte(`"\*?[]{}^@`, b) >= 0 {
			fmt.Fprintf(&quoted, `\%03o`, b)
		} else {
			quoted.WriteByte(b)
		}
	}
	return `"` + quoted.String() + `"`
}

// container comes last, as its advice is wanted only if something failed.
func (d *doctor) container() {
	engine := containerEngine()
	switch {
	case engine == "":
		d.add(passed, "container", "no sign of one")
	case d.failures == 0:
		d.add(passed, "container", "inside one ("+engine+"), which allows enough")
	default:
		d.add(warned, "container", "inside one ("+engine+"), whose own restrictions may be the cause")
		d.fix("start it with --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined, " +
			"a writable /sys/fs/cgroup, and the data directory on a volume; docs/deployment.md has the whole command")
	}
}

func containerEngine() string {
	for _, sign := range [][2]string{{"/run/.containerenv", "Podman"}, {"/.dockerenv", "Docker"}, {"/run/systemd/container", "as systemd says"}} {
		if _, err := os.Stat(sign[0]); err == nil {
			return sign[1]
		}
	}
	if os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		return "Kubernetes"
	}
	return ""
}
