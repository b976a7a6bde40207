package netns

import (
	"net/netip"
	"sync"

	"github.com/sandboxd/sandboxd/internal/egress"
)

const maxNames = 4096

// names hands out the made-up addresses, 198.19.0.0/16, by which the relay knows
// the name behind a connection. Past maxNames it forgets the oldest, whose address
// then rests for a long time, so that a stale one does not lead to another host.
type names struct {
	mu      sync.Mutex
	next    uint16
	numbers map[string]uint16
	targets map[uint16]egress.Target
}

// assign returns target's made-up address, and keeps its newest real ones.
func (n *names) assign(target egress.Target) [4]byte {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.numbers == nil {
		n.numbers, n.targets = map[string]uint16{}, map[uint16]egress.Target{}
	}
	number, known := n.numbers[target.String()]
	if !known {
		n.next++
		number = n.next
		if oldest, ok := n.targets[number-maxNames]; ok {
			delete(n.numbers, oldest.String())
			delete(n.targets, number-maxNames)
		}
		n.numbers[target.String()] = number
	}
	n.targets[number] = target
	return [4]byte{198, 19, byte(number >> 8), byte(number)}
}

// target returns what an IPv4 address means to the sandbox. It is false for an
// address of ours, in 198.18.0.0/15, that stands for no name.
func (n *names) target(addr netip.Addr) (egress.Target, bool) {
	b := addr.As4()
	if b[0] != 198 || b[1] != 18 && b[1] != 19 {
		return egress.Literal(addr), true
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	target, ok := n.targets[uint16(b[2])<<8|uint16(b[3])]
	return target, ok && b[1] == 19
}
