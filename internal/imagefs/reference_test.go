package imagefs

import (
	"path"
	"strings"
	"testing"
)

var someDigest = "sha256:" + strings.Repeat("ab", 32)

func TestNormalize(t *testing.T) {
	for ref, want := range map[string]string{
		"python":                           "docker.io/library/python:latest",
		" python:3.12-slim\r\n":            "docker.io/library/python:3.12-slim",
		"index.docker.io/python":           "docker.io/library/python:latest",
		"me/app:V1":                        "docker.io/me/app:V1",
		"GHCR.io/a/b/c":                    "ghcr.io/a/b/c:latest",
		"localhost/app":                    "localhost/app:latest",
		"[::1]:5000/app:1":                 "[::1]:5000/app:1",
		"host:5000/app:tag@" + someDigest:  "host:5000/app@" + someDigest,
		"my_org/a__b.c--d@" + someDigest:   "docker.io/my_org/a__b.c--d@" + someDigest,
		"registry-1.docker.io/library/x:1": "docker.io/library/x:1",
	} {
		if got, err := Normalize(ref); got != want {
			t.Errorf("Normalize(%q) = %q, %v; want %q", ref, got, err, want)
		}
	}
	for _, ref := range []string{
		"", "Python", "a b", "app:", "app:..", "a//b", "/app", "a/../b", "a/./b", "../app", "./app", "host.io/", "app@sha256:12", "app@", "app:a:b",
		"https://host.io/app", "me:pw@host.io/app", "host.io?x=/app", "app:1\x00", ":5000/app", strings.Repeat("a", 600),
	} {
		if got, err := Normalize(ref); err == nil {
			t.Errorf("Normalize(%q) = %q", ref, got)
		} else {
			wantIs(t, err, ErrBadReference)
		}
	}
}

func FuzzNormalize(f *testing.F) {
	for _, seed := range []string{"python", "host:5000/a/b:1", "a/../b", "[::1]/x@" + someDigest} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, ref string) {
		full, err := Normalize(ref)
		if err != nil {
			return
		}
		if again, _ := Normalize(full); again != full || path.Clean(full) != full || strings.ContainsAny(full, " ?#%\\*\n") || !Match([]string{full}, ref) {
			t.Errorf("%q gave %q, and that %q", ref, full, again)
		}
	})
}

func TestMatch(t *testing.T) {
	for _, c := range []struct {
		pattern string
		yes, no []string
	}{
		{"python", []string{"python:3", "docker.io/library/python", "python@" + someDigest}, []string{"python3", "me/python", "evil.io/library/python"}},
		{"python:3.*-slim", []string{"python:3.12-slim"}, []string{"python:3.12", "python", "python:3.12-slim@" + someDigest}},
		{"ghcr.io/acme/*", []string{"ghcr.io/acme/a", "GHCR.IO/acme/a/b:1"}, []string{"ghcr.io/acme2/a", "ghcr.io.evil.io/acme/a", "ghcr.io/acme/../x"}},
		{"*.acme.io/*", []string{"eu.acme.io/a/b"}, []string{"evil.io/x.acme.io/a", "acme.io/a"}},
		{"docker.io/*", []string{"python", "me/app"}, []string{"ghcr.io/app"}},
		{"acme/*", []string{"acme/app"}, []string{"acme.io/app", "python"}},
		{"[::1]:5000/*", []string{"[::1]:5000/app"}, []string{"[::1]:5001/app"}},
		{"app@" + someDigest, []string{"app:1@" + someDigest}, []string{"app"}},
		{"*", []string{"python", "ghcr.io/a/b"}, []string{"not a name"}},
	} {
		for want, refs := range map[bool][]string{true: c.yes, false: c.no} {
			for _, ref := range refs {
				if Match([]string{"other", c.pattern}, ref) != want {
					t.Errorf("Match(%q, %q) = %v", c.pattern, ref, !want)
				}
			}
		}
	}
	if Match(nil, "python") {
		t.Error("an empty list lists python")
	}
}
