package sandboxtest

import (
	"net/http"
	"os"
	"os/exec"
	"testing"
)

// If the harness lost its user, every other test would pass as root and prove less than it claims.
func TestSuiteRunsAsAnOrdinaryUser(t *testing.T) {
	home := provided(t, "HOME")
	if wantRoot := os.Getenv("SANDBOXTEST_AS") == "root"; (os.Geteuid() == 0) != wantRoot {
		t.Errorf("uid = %d, with root asked for: %t", os.Geteuid(), wantRoot)
	}
	info, err := os.Stat(home)
	if err != nil {
		t.Fatal(err)
	}
	if info.Mode().Perm() != 0o700 || os.Getenv("HOME") != home {
		t.Errorf("HOME = %s, want %s with mode 0700, which has %v", os.Getenv("HOME"), home, info.Mode())
	}
}

func TestRegistryServesEveryStandIn(t *testing.T) {
	registry := provided(t, "REGISTRY")
	for name := range official {
		req, err := http.NewRequest(http.MethodHead, "http://"+registry+"/v2/standin/"+name+"/manifests/latest", nil)
		if err != nil {
			t.Fatal(err)
		}
		req.Header.Set("Accept", "application/vnd.oci.image.index.v1+json")
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			t.Errorf("%s: %s", name, resp.Status)
		}
	}
}

func TestStopLetsAProcessEndInItsOwnWay(t *testing.T) {
	p := Start(t, exec.Command("sh", "-c", `trap 'exit 7' TERM; echo up; while sleep 0.01; do :; done`))
	WaitFor(t, "the trap", func() bool { return p.Log() == "up\n" })
	if code := p.Stop(); code != 7 {
		t.Errorf("exit code = %d, want 7", code)
	}
}
