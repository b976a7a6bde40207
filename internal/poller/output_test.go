package poller

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// hideSlowly is masking by its definition: every byte of every occurrence goes.
func hideSlowly(text string, variables []protocol.Variable) string {
	out := []byte(text)
	for _, v := range variables {
		for i := range text {
			if v.Secret && strings.HasPrefix(text[i:], v.Value) {
				copy(out[i:], bytes.Repeat([]byte{0}, len(v.Value)))
			}
		}
	}
	for bytes.Contains(out, []byte{0, 0}) {
		out = bytes.ReplaceAll(out, []byte{0, 0}, []byte{0})
	}
	return strings.ReplaceAll(string(out), "\x00", "***")
}

func TestMaskDoesNotDependOnHowOutputIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var variables []protocol.Variable
		for _, value := range rapid.SliceOfN(rapid.StringMatching(`[ab]{0,5}`), 0, 3).Draw(t, "values") {
			variables = append(variables, protocol.Variable{Value: value, Secret: rapid.Bool().Draw(t, "secret")})
		}
		writes := rapid.SliceOf(rapid.StringMatching(`[abc]{0,8}`)).Draw(t, "writes")
		var got strings.Builder
		m := secretsOf(variables).mask(&got)
		for _, write := range writes {
			fmt.Fprint(m, write)
		}
		m.flush()
		if want := hideSlowly(strings.Join(writes, ""), variables); got.String() != want {
			t.Fatalf("got %q, want %q", &got, want)
		}
	})
}

func TestMaskHoldsBackOnlyWhatMayBeSecret(t *testing.T) {
	var got strings.Builder
	fmt.Fprint(secretsOf([]protocol.Variable{{Value: "hunter2\r\n", Secret: true}}).mask(&got), "hunter2, then hunt")
	if want := "***, then "; got.String() != want {
		t.Errorf("got %q, want %q", &got, want)
	}
}

func TestLogKeepsItsStartAndItsEndWithinTheLimit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		log := newTaskLog(minLogBytes)
		var all, got []byte
		for i, size := range rapid.SliceOf(rapid.IntRange(0, 700)).Draw(t, "sizes") {
			write := bytes.Repeat([]byte{'a' + byte(i%26)}, size)
			all = append(all, write...)
			fmt.Fprintf(log, "%s", write)
		}
		log.close()
		err := log.ship(t.Context(), func(_ context.Context, offset int64, data []byte) error {
			got = append(got[:offset], data...)
			return nil
		})
		want := string(all)
		if len(all) > minLogBytes {
			want = fmt.Sprintf("%s\n…(%d bytes truncated)…\n%s", all[:704], len(all)-960, all[len(all)-256:])
		}
		if err != nil || string(got) != want || len(got) > minLogBytes {
			t.Fatalf("got %q, %v, want %q", got, err, want)
		}
	})
}
