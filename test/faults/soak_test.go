package faults

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

var (
	jobs       = flag.Int("jobs", 1600, "the length of the soak")
	identities = flag.Int("identities", 24, "how many identities the soak has")
)

const (
	soakers = 4
	phases  = 8
)

// soakJob does one job of the mix for an identity that nobody else is using.
func (r *rig) soakJob(ctx context.Context, identity string, dice, n int) error {
	want := fmt.Sprintln(n)
	echo := fmt.Sprint("echo ", n)
	switch {
	case dice < 10:
		return r.prints(ctx, identity, python(fmt.Sprintf("print(%d)", n)), want)
	case dice < 110:
		return r.prints(ctx, identity, request{Command: echo}, want)
	case dice < 130:
		return r.prints(ctx, identity, request{Command: "sleep 1000 & tee out/a", Stdin: want}, want)
	case dice < 150:
		return r.prints(ctx, identity, shell(echo), want)
	case dice < 170:
		f := file{identity, "soak"}
		return errors.Join(r.upload(ctx, f, want), r.prints(ctx, identity, request{Command: "cat files/soak"}, want), r.holds(ctx, f, want))
	case dice < 178:
		return r.ends(ctx, identity, request{Command: "head -c 500000 /dev/zero; kill -KILL $$"}, "signal", "")
	case dice < 186:
		return r.prints(ctx, "", shell(echo+" | tee $ARTIFACT_DIR/a"), want)
	case dice < 188:
		return r.prints(ctx, "", python(fmt.Sprintf("print(%d)", n)), want)
	case dice < 190:
		return r.prints(ctx, "", request{Language: "sh", Code: echo, Network: "bridge"}, want)
	case dice < 192:
		return r.ends(ctx, identity, request{Language: "sh", Code: "sleep 1000", TimeoutSeconds: 0.01}, "timeout", "")
	case dice < 194:
		return r.ends(ctx, identity, request{Language: "sh", Code: "exec dd if=/dev/zero of=/dev/null bs=64M count=1", Memory: "16m"}, "memory", "")
	case dice < 196:
		call := request{Language: "python", REPL: "soak", Code: fmt.Sprintf("print(%d)", n)}
		return errors.Join(r.prints(ctx, identity, call, want), r.delete(ctx, identity, "/v1/repls/soak"))
	case dice < 198:
		ctx, leave := context.WithTimeout(ctx, time.Duration(n%20)*time.Millisecond)
		defer leave()
		if err := r.prints(ctx, identity, request{Command: "sleep 1000"}, ""); !errors.Is(err, errCut) {
			return fmt.Errorf("a command that was left: %v", err)
		}
		return nil
	}
	r.mu.Lock()
	delete(r.acked, file{identity, "soak"})
	r.mu.Unlock()
	return r.delete(ctx, identity, "/v1/workspace")
}

// After each phase the shared check holds descriptors, and all else, to what the server had at its start.
func TestSoak(t *testing.T) {
	r := newRig(t, "max_concurrency: 16").withPython().start()
	var sizes []int
	for phase := range phases {
		start := time.Now()
		must(t, together(soakers, func(i int) work {
			random := rand.New(rand.NewPCG(r.rand.Uint64(), 0))
			return func(ctx context.Context) (err error) {
				for done := 0; done < *jobs/phases/soakers && err == nil; done++ {
					identity := fmt.Sprint("soaker-", i, "-", random.IntN(max(*identities/soakers, 1)))
					err = r.soakJob(ctx, identity, random.IntN(200), random.IntN(1e9))
				}
				return err
			}
		})(t.Context()))
		took, open := time.Since(start), len(descriptors(r.supervisor))
		sizes = append(sizes, memory(r.supervisor, "RssAnon"))
		r.check()
		t.Logf("%d jobs, the last %d in %v: %d KiB, %s threads, %d descriptors and then %d at rest", (phase+1)**jobs/phases, *jobs/phases,
			took.Round(time.Millisecond), sizes[phase]>>10, status(r.supervisor, "Threads"), open, len(descriptors(r.supervisor)))
	}
	// The collector makes the size swing, so the last phases' least is held to the first phases' most.
	if early, late := slices.Max(sizes[:3]), slices.Min(sizes[phases-2:]); late > early+early/4+2*mib {
		t.Errorf("the supervisor grew from %d KiB to %d KiB", early>>10, late>>10)
	}
	r.finish()
}
