package agent

import (
	"go/build"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestCommandsArriveWhole(t *testing.T) {
	field := rapid.StringMatching(`[^\x00]*`)
	rapid.Check(t, func(t *rapid.T) {
		sent := Command{field.Draw(t, "dir"), rapid.SliceOfN(field, 1, -1).Draw(t, "args"), rapid.SliceOf(field).Draw(t, "env")}
		got, ok := parseCommand(sent.Start()[headerSize:])
		if !ok || got.Dir != sent.Dir || !slices.Equal(got.Args, sent.Args) || !slices.Equal(got.Env, sent.Env) {
			t.Fatalf("sent %q, got %q, %v", sent, got, ok)
		}
	})
}

func FuzzCommand(f *testing.F) {
	for _, seed := range []string{"", "\x01\x00\x00\x00/\x00sh\x00A=b", "\xff\xff\xff\xff/\x00a", "\x00\x00\x00\x00/"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		if c, ok := parseCommand(body); ok && (len(c.Args) == 0 || !reflect.DeepEqual(c.Start()[headerSize:], body)) {
			t.Fatalf("%q was read as %q", body, c)
		}
	})
}

func FuzzReport(f *testing.F) {
	for _, seed := range []Report{{}, {3 << 8, true, 1, 2}, {Status: 1 << 16}, {CPUMicros: -1}, {MaxRSS: 1 << 62}} {
		f.Add(seed.encode())
	}
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, message []byte) {
		r, err := ParseReport(message)
		if err != nil {
			return
		}
		if again, err := ParseReport(r.encode()); err != nil || again != r || r.Status > 0xffff || r.CPUMicros*1000 < 0 || r.MaxRSS < 0 {
			t.Fatalf("%q was read as %+v, and that as %+v, %v", message, r, again, err)
		}
	})
}

func TestImportsLetTheAgentStartEarly(t *testing.T) {
	pkg, err := build.ImportDir(".", 0)
	if want := []string{"C", "errors", "runtime", "slices", "syscall", "unsafe"}; err != nil || !slices.Equal(pkg.Imports, want) {
		t.Errorf("the imports are %q, %v; want %q", pkg.Imports, err, want)
	}
}
